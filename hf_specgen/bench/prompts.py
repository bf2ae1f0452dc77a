"""Questions in Spec-Bench's format: JSON Lines with `turns`, and optionally `category` and `question_id`."""

import codecs
import json
import random
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
# Spec-Bench reports these eight MT-Bench categories as one group.
_CONVERSATION = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}


@dataclass(frozen=True)
class Question:
    identifier: str
    category: str
    turns: tuple[str, ...]


def read_questions(path: Path) -> list[Question]:
    try:
        content = path.read_bytes()
        text = content.decode(
            "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        )
    except OSError as error:
        raise OSError(f"Cannot read the prompts in {str(path)!r} ({error.strerror}): check the path.") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}, is not UTF-8 text: save the file as UTF-8.") from error
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")  # `splitlines` also splits inside strings
    questions = [_parse(line, path, number) for number, line in enumerate(lines, start=1) if line.strip()]
    if not questions:
        raise ValueError(
            f'{path} holds no prompts: write one per line, such as {{"turns": ["Why is the sea salty?"]}}.'
        )
    return questions


def _parse(line: str, path: Path, number: int) -> Question:
    try:
        record: Any = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}, line {number}, is not JSON ({error.msg}): write one whole object per line."
        ) from error
    fields = {name.strip().lower(): value for name, value in record.items()} if isinstance(record, dict) else {}
    turns = fields.get("turns")
    turns = [turns] if isinstance(turns, str) else turns
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, str) and turn.strip() for turn in turns):
        raise ValueError(f'{path}, line {number}, needs "turns": a list of texts that are not empty.')
    category = str(fields.get("category") or "").strip().lower() or "other"
    return Question(
        str(fields.get("question_id", number)), "conversation" if category in _CONVERSATION else category, tuple(turns)
    )


def sample_questions(questions: list[Question], per_category: int, seed: int) -> list[Question]:
    """Up to `per_category` of each, with the categories taking turns so that none has the tables warmest."""
    groups: dict[str, list[Question]] = {}
    for question in questions:
        groups.setdefault(question.category, []).append(question)
    chooser = random.Random(seed)
    chosen = [chooser.sample(group, len(group))[:per_category] for group in groups.values()]
    return [question for turn in zip_longest(*chosen) for question in turn if question is not None]

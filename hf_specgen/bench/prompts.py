"""The questions of a benchmark: the user's turns of each example, in Spec-Bench's categories."""

import logging
import os
import random
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from ..utils.data import read_examples

logger = logging.getLogger(__name__)
BUILT_IN = Path(__file__).with_name("prompts.jsonl")
# Spec-Bench reports these eight MT-Bench categories as one group.
_CONVERSATION = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}


@dataclass(frozen=True)
class Question:
    identifier: str
    category: str
    turns: tuple[str, ...]
    json_schema: str | None = None


def read_questions(source: str | os.PathLike[str]) -> list[Question]:
    examples = read_examples(source)
    if place := next((one.place for one in examples for role, _ in one.messages if role in ("system", "tool")), None):
        logger.warning(
            "%s, has a system prompt or a tool's message, but the benchmark sends only the user's turns. "
            "To include that text, move it to a user's turn.",
            place,
        )
    return [
        Question(
            example.identifier,
            "conversation" if example.category in _CONVERSATION else example.category or "other",
            example.user_turns,
            example.json_schema,
        )
        for example in examples
    ]


def sample_questions(questions: list[Question], per_category: int, seed: int) -> list[Question]:
    """Up to `per_category` questions of each category.

    The categories are interleaved, because later questions benefit from what the drafter's tables have learned.
    """
    groups: dict[str, list[Question]] = {}
    for question in questions:
        groups.setdefault(question.category, []).append(question)
    chooser = random.Random(seed)
    chosen = [chooser.sample(group, len(group))[:per_category] for group in groups.values()]
    return [question for turn in zip_longest(*chosen) for question in turn if question is not None]

"""The field names of the common data set layouts. Within a group, the earlier name takes precedence."""

import math
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

CONVERSATIONS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question")
SYSTEMS = ("system", "system_prompt", "system_message")
ANSWERS = ("answer", "response", "completion", "output", "chosen", "solution", "target")
LABELS = ("question_id", "id", "category")
MAIN = (*CONVERSATIONS, "turns", *PROMPTS, "text", "query", "problem", "input", "chosen")  # a record needs one
KNOWN = frozenset((*MAIN, *SYSTEMS, *ANSWERS, *LABELS, "context", "history"))

Records = Iterator[tuple[str, Any]]  # each record comes with its file and line, for error messages


class BadRecord(Exception):
    """Its message continues a sentence that starts with the record's file and line."""


@lru_cache(maxsize=1024)
def field_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def has_main_field(names: Iterable[str]) -> bool:
    return any(field_name(name) in MAIN for name in names)


def filled_fields(record: dict[Any, Any]) -> dict[str, Any]:
    """The record's fields under normalised names, without the blank ones."""
    fields: dict[str, Any] = {}
    for key, value in record.items():
        name = field_name(str(key))
        if not is_blank(value) and fields.setdefault(name, value) != value and name in KNOWN:
            raise BadRecord(f"has two fields named {name!r}: rename one")
    return fields


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value in ([], {}) or (isinstance(value, float) and math.isnan(value))  # pandas' blank


def quote(value: Any) -> str:
    """The start of a value, for an error message."""
    text = str(value).strip()
    return repr(text if len(text) <= 60 else text[:60] + "...")

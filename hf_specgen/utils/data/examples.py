"""Users' examples: conversations and plain texts."""

import json
import logging
import os
from dataclasses import dataclass, field, replace
from typing import Any

from .fields import ANSWERS, LABELS, MAIN, BadRecord, field_name, filled_fields, quote
from .layouts import as_messages, take_conversation, take_text
from .limits import USE_LESS, check_limits
from .messages import Message, is_message
from .records import read_records

logger = logging.getLogger(__name__)
# Not worth a warning: pandas' row numbers, and Spec-Bench's reference answers.
_BOOKKEEPING = {*LABELS, "index", "unnamed:_0", "__index_level_0__", "reference", "json_schema"}


@dataclass(frozen=True)
class Example:
    """Either `messages` or `text` is filled."""

    identifier: str
    category: str = ""
    messages: tuple[Message, ...] = ()
    text: str = ""
    place: str = field(default="", compare=False)  # the file and line
    json_schema: str | None = None  # that the benchmark holds the answer to

    @property
    def user_turns(self) -> tuple[str, ...]:
        return tuple(text for role, text in self.messages if role == "user") or (self.text,)


def read_examples(data: Any) -> list[Example]:
    """From a file, a data set's id, a `datasets.Dataset` or a list of records."""
    source = data if isinstance(data, str | os.PathLike) else "`data`"
    examples: list[Example] = []
    ignored: set[str] = set()
    try:
        for place, record in read_records(data):
            try:
                check_limits(record)
                if example := _example(_as_object(record), len(examples) + 1, place, ignored):
                    examples.append(example)
            except BadRecord as fault:
                raise ValueError(f"{place}, {fault}.") from None
    except MemoryError:
        examples.clear()
        raise ValueError(f"{source} does not fit in memory: {USE_LESS}.") from None
    if not examples:
        raise ValueError(
            f'{source} holds no prompts or texts: add some, such as {{"prompt": "Why is the sea salty?"}}.'
        )
    if names := sorted(ignored - _BOOKKEEPING):
        logger.warning(
            "%s has fields that are not used: %s. If the model should see one, move its text to the prompt or answer.",
            source,
            ", ".join(map(quote, names[:20])),
        )
    return examples


def _as_object(record: Any) -> dict[str, Any]:
    if isinstance(record, dict):
        return record
    if isinstance(record, str):
        return {"text": record}
    if isinstance(record, list) and any(map(is_message, record)):
        return {"messages": record}
    raise BadRecord(
        f"has {quote(record)}, without field names: make it an object with a 'prompt', "
        "as pandas does with orient='records'"
    )


def _example(record: dict[str, Any], number: int, place: str, ignored: set[str]) -> Example | None:
    fields = filled_fields(record)
    identifier = str(fields.get("question_id", fields.get("id", number))).strip()
    category = str(fields.get("category", "")).strip().lower()
    name = next((name for name in MAIN if name in fields), None)
    if name is None:
        names = [field_name(str(name)) for name in record]
        if "text" in names and fields.keys().isdisjoint(ANSWERS):  # plain text keeps its blank lines as rows
            return None
        if blank := next((name for name in MAIN if name in names), None):
            raise BadRecord(f"has nothing in {blank!r}: fill it in, or remove that record")
        raise BadRecord(
            f"has no text in its fields {quote(', '.join(names))}: "
            "give it a 'prompt', 'text', 'messages', 'conversations' or 'turns' field"
        )
    if name == "text" or (name == "chosen" and as_messages(fields[name], name) is None):
        example = Example(identifier, category, text=take_text(fields, name), place=place)
    else:
        example = Example(identifier, category, tuple(take_conversation(fields, name, ignored)), place=place)
    if (schema := fields.get("json_schema")) is not None:
        example = replace(example, json_schema=schema if isinstance(schema, str) else json.dumps(schema, default=str))
    ignored.update(name for name in fields.keys() - ignored - _BOOKKEEPING if not _is_copy(name, fields[name], example))
    return example


def _is_copy(name: str, value: Any, example: Example) -> bool:
    """Many data sets give the prompt twice, or add the whole example as formatted text."""
    if name not in MAIN or not isinstance(value, str):
        return False
    return any(value.strip() in turn or turn in value for turn in example.user_turns)

"""From a record in any common layout to a conversation or a plain text."""

import json
import os
from dataclasses import dataclass, field, replace
from typing import Any

from .records import field_name, read_records

_CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question")
_ANSWERS = ("answer", "response", "completion", "output")
_FIELDS = (*_CONVERSATIONS, "turns", *_PROMPTS, "text")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "bot": "assistant"}
_ROLES |= {"developer": "system"} | {role: role for role in ("system", "user", "assistant", "tool")}
Message = tuple[str, str]  # a role and its text


@dataclass(frozen=True)
class Example:
    """Either `messages` or `text` is filled."""

    identifier: str
    category: str = ""
    messages: tuple[Message, ...] = ()
    text: str = ""
    place: str = field(default="", compare=False)  # the file and line

    @property
    def user_turns(self) -> tuple[str, ...]:
        return tuple(text for role, text in self.messages if role == "user") or (self.text,)


class _BadRecord(Exception):
    pass


def read_examples(source: str | os.PathLike[str]) -> list[Example]:
    examples: list[Example] = []
    for place, record in read_records(source, _FIELDS):
        if _is_blank_text(record):
            continue
        try:
            examples.append(replace(_example(record, len(examples) + 1), place=place))
        except _BadRecord as fault:
            raise ValueError(f"{place}, {fault}.") from None
    if not examples:
        raise ValueError(
            f'{source} holds no prompts or texts: add some, such as {{"prompt": "Why is the sea salty?"}}.'
        )
    return examples


def _is_blank_text(record: Any) -> bool:
    """Data sets of plain text keep their blank lines as rows."""
    return isinstance(record, dict) and "text" in map(field_name, record) and _fields(record).keys().isdisjoint(_FIELDS)


def _example(record: Any, number: int) -> Example:
    if isinstance(record, str | list):
        record = {"text" if isinstance(record, str) else "messages": record}
    fields = _fields(record)
    identifier = str(fields.get("question_id", fields.get("id", number))).strip()
    category = str(fields.get("category", "")).strip().lower()
    name = next((name for name in _FIELDS if name in fields), None)
    if name is None:
        raise _BadRecord("has no text: give it a 'prompt', 'text', 'messages', 'conversations' or 'turns' field")
    value = fields[name]
    if name == "text":
        return Example(identifier, category, text=_words(value, name))
    if name == "turns":
        messages = [("user", _words(turn, name)) for turn in _items(value, name)]
    elif name in _CONVERSATIONS or isinstance(value, list):
        messages = [message for message in map(_message, _items(value, name)) if message[1]]
    else:
        parts = [_words(fields[part], part) for part in (name, "input", "context") if part in fields]
        messages = [("user", "\n\n".join(parts))]
        if isinstance(fields.get("system"), str):
            messages.insert(0, ("system", _words(fields["system"], "system")))
    answer = next((fields[part] for part in _ANSWERS if part in fields), None) if name in _PROMPTS else None
    if isinstance(answer, str | int | float):
        messages.append(("assistant", _words(str(answer), "answer")))
    if all(role != "user" for role, _ in messages):
        raise _BadRecord(f"has no message from the user: add one to {name!r}")
    return Example(identifier, category, tuple(messages))


def _fields(record: Any) -> dict[str, Any]:
    """The record's fields under normalised names, without the blank ones."""
    items = record.items() if isinstance(record, dict) else ()
    return {field_name(name): value for name, value in items if value is not None and str(value).strip()}


def _items(value: Any, name: str) -> list[Any]:
    """The value as a list. A CSV or TSV cell holds a list as JSON text."""
    if isinstance(value, str):
        try:
            parsed = json.loads(value)
        except ValueError:
            parsed = None
        value = parsed if isinstance(parsed, list) else [value]
    if not isinstance(value, list) or not value:
        raise _BadRecord(f"needs a list that is not empty in {name!r}")
    return value


def _message(item: Any) -> Message:
    fields = _fields(item)
    role = _ROLES.get(field_name(fields.get("role", fields.get("from"))))
    if role is None:
        raise _BadRecord("has a message without a known role: give each a 'role' of system, user, assistant or tool")
    content = fields.get("content", fields.get("value"))
    if isinstance(content, list):  # a list of content parts, of which only the text is used
        content = "\n".join(part if isinstance(part, str) else str(_fields(part).get("text", "")) for part in content)
    return role, "" if role != "user" and not content else _words(content, "content")  # a tool call has no text


def _words(value: Any, name: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise _BadRecord(f"needs text that is not empty in {name!r}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise _BadRecord(f"has half of a surrogate pair in {name!r}: remove that escape") from None
    return value.strip()

"""From the messages of a record to roles and texts. Whatever is left out is named in `ignored`."""

import json
from typing import Any

from .fields import BadRecord, field_name, filled_fields, is_blank, quote

Message = tuple[str, str]  # a role and its text
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "function_response", "observation", "ipython"), "tool"),
}
_CONTENTS = ("content", "value", "text", "parts")
_TOOL_CALLS = ("tool_calls", "function_call")


def is_message(item: Any) -> bool:
    return isinstance(item, dict) and any(field_name(str(name)) in ("role", "from") for name in item)


def is_part(item: Any) -> bool:
    """Whether this is an item of a message's content, such as {"type": "text", "text": "Why?"}."""
    return isinstance(item, dict) and ("type" in item or "text" in item) and not is_message(item)


def read_messages(items: list[Any], name: str, ignored: set[str]) -> list[Message]:
    return [message for item in items if (message := _message(item, name, ignored))[1]]


def _message(item: Any, name: str, ignored: set[str]) -> Message:
    if not isinstance(item, dict):
        raise BadRecord(
            f"has {quote(item)} in {name!r} where a message belongs: give each a 'role' and a 'content', "
            "or list the user's texts in 'turns'"
        )
    fields = filled_fields(item)
    speaker = fields.pop("role", None) or fields.pop("from", None)
    role = _ROLES.get(field_name(str(speaker)))
    if role is None:
        raise BadRecord(
            f"has a message without a known role, {quote(speaker or item)}: "
            "give each a 'role' of system, user, assistant or tool"
        )
    content = next((fields.pop(key) for key in _CONTENTS if key in fields), "")
    texts = [read_content(content, ignored), *(as_text(fields.pop(key)) for key in _TOOL_CALLS if key in fields)]
    text = "\n".join(filter(None, texts))
    ignored.update(fields.keys() - {"tool_call_id", "name"})
    return role, words(text, "content") if text or role == "user" else ""


def read_content(content: Any, ignored: set[str]) -> str:
    texts = []
    for part in content if isinstance(content, list) else [content]:
        if not is_part(part) or part.get("type") in ("tool_use", "tool_result"):
            texts.append(as_text(part))
        elif not is_blank(text := part.get("text") or part.get("content") or part.get("value")):
            texts.append(as_text(text))
        elif part.get("type") not in (None, "text"):
            ignored.add(f"{part['type']} content")
    return "\n".join(texts)


def as_text(value: Any) -> str:
    if isinstance(value, list | dict):
        try:
            return json.dumps(value, ensure_ascii=False, default=str)
        except TypeError:  # a Python literal may have keys that JSON lacks
            return str(value)
    return "" if value is None else str(value)


def words(value: Any, name: str) -> str:
    if is_blank(value):
        raise BadRecord(f"needs text that is not empty in {name!r}")
    if not isinstance(value, str):
        raise BadRecord(f"has {quote(value)} in {name!r}, which is not text: give it a string")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadRecord(f"has half of a surrogate pair in {name!r}: remove that escape") from None
    return value.strip()

"""From the fields of a record, in any common layout, to a conversation or a plain text.

Each function removes the fields that it uses, so that the caller can report the rest.
"""

import re
from typing import Any

from .cells import Cell, parse_list
from .fields import ANSWERS, CONVERSATIONS, PROMPTS, SYSTEMS, BadRecord, quote
from .messages import Message, as_text, is_message, is_part, read_content, read_messages, words

_LIST_START = re.compile(r"""\s*\[\s*(?:['"{\[]|array\(|np\.)""")
_MESSAGES_START = re.compile(r"""\s*\[\s*\{\s*['"](?:role|content|from)['"]""")


def take_text(fields: dict[str, Any], name: str) -> str:
    text = words(fields.pop(name), name)
    for other in (*SYSTEMS, "answer", "response", "completion", "output"):
        if isinstance(fields.get(other), str) and fields[other].strip() not in text:
            raise BadRecord(
                f"has both {name!r} and {other!r}: rename {name!r} to 'prompt' if it is one, or else remove {other!r}"
            )
    return text


def take_conversation(fields: dict[str, Any], name: str, ignored: set[str]) -> list[Message]:
    messages = _history(fields, ignored) + _main_messages(fields, name, ignored)
    if all(role != "user" for role, _ in messages):
        raise BadRecord(f"has no message from the user: add one to {name!r}")
    # Beside a finished conversation, an answer is a copy or a summary of it.
    if messages[-1][0] != "assistant" or name in PROMPTS:
        messages = _with_answer(messages, fields, ignored)
    return _with_system(messages, fields, ignored)


def as_messages(value: Any, name: str) -> list[Any] | None:
    """The value as a list of messages, if it is one message, a list of them, or such a list saved as text."""
    if isinstance(value, str):
        items = parse_list(value) if value.lstrip().startswith("[") and "{" in value[:20] else None
        if items is None and isinstance(value, Cell) and _MESSAGES_START.match(value) and name in PROMPTS:
            raise _broken_list(value, name)
        is_chat = items and all(is_message(item) and item.keys() & {"content", "value"} for item in items)
        return items if is_chat else None
    items = value if isinstance(value, list) else [value]
    return items if any(map(is_message, items)) else None


def _main_messages(fields: dict[str, Any], name: str, ignored: set[str]) -> list[Message]:
    if name in (*CONVERSATIONS, "turns"):
        items = _items(fields.pop(name), name)
        if name == "turns" and not any(map(is_message, items)):
            return [("user", words(turn, name)) for turn in items]
        return read_messages(items, name, ignored)
    if (messages := as_messages(fields[name], name)) is not None:
        del fields[name]
        *earlier, (role, text) = read_messages(messages, name, ignored) or [("system", "")]
        return [*earlier, (role, "\n\n".join([text, *_inputs(fields, ignored)]) if role == "user" else text)]
    return [("user", _prompt(fields, name, ignored))]


def _prompt(fields: dict[str, Any], name: str, ignored: set[str]) -> str:
    value = fields.pop(name)
    items = parse_list(value) if isinstance(value, Cell) else value
    if isinstance(items, list) and items and all(isinstance(item, str) for item in items):
        raise BadRecord(f"has a list of texts in {name!r}: name the field 'turns', or give each text its own record")
    if isinstance(items, list) and items and all(map(is_part, items)):
        value = read_content(items, ignored)
    parts = [words(value, name)]
    for other in PROMPTS:
        # A prompt that was made from a template already holds the instruction or the question.
        if isinstance(fields.get(other), str) and (part := words(fields.pop(other), other)) not in parts[0]:
            parts.insert(0 if other == "instruction" else len(parts), part)
    text = fields.get("text")
    if isinstance(text, str) and text.strip() not in parts[0] and all(part not in text for part in parts):
        raise BadRecord(f"has both {name!r} and 'text': rename 'text' to 'input' or 'answer', or remove one of them")
    return "\n\n".join(parts + _inputs(fields, ignored))


def _inputs(fields: dict[str, Any], ignored: set[str]) -> list[str]:
    """What a prompt refers to, as in Alpaca and Dolly."""
    values = {name: fields.pop(name) for name in ("input", "context") if name in fields}
    return [
        words(read_content(value, ignored) if isinstance(value, list) else as_text(value), name)
        for name, value in values.items()
    ]


def _history(fields: dict[str, Any], ignored: set[str]) -> list[Message]:
    """Earlier turns, as messages or as pairs of a prompt and its answer."""
    value = fields.get("history")
    items = parse_list(value) if isinstance(value, str) else value
    if not isinstance(items, list):
        return []
    if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in items):
        roles = ("user", "assistant")
        items = [{"role": role, "content": text} for pair in items for role, text in zip(roles, pair, strict=True)]
    elif not any(map(is_message, items)):
        return []
    del fields["history"]
    return read_messages(items, "history", ignored)


def _with_answer(messages: list[Message], fields: dict[str, Any], ignored: set[str]) -> list[Message]:
    name = next((name for name in ANSWERS if name in fields), None)
    if name is None:
        return messages
    value = fields.pop(name)
    if (items := as_messages(value, name)) is not None:
        answer = read_messages(items, name, ignored)
        return answer if messages[0] in answer else messages + answer  # preference data may repeat the prompt
    if isinstance(value, list):
        if len(value) > 1 and not all(map(is_part, value)):
            raise BadRecord(f"has several answers in {name!r}, {quote(value)}: keep one, or join them into a string")
        value = read_content(value, ignored)
    return [*messages, ("assistant", words(as_text(value), name))]


def _with_system(messages: list[Message], fields: dict[str, Any], ignored: set[str]) -> list[Message]:
    name = next((name for name in SYSTEMS if isinstance(fields.get(name), str | list)), None)
    if name is None:
        return messages
    system = words(read_content(fields.pop(name), ignored), name)
    if messages[0][0] != "system":
        return [("system", system), *messages]
    if system not in messages[0][1]:
        raise BadRecord(f"has one system prompt in {name!r} and another in its messages: keep one")
    return messages


def _items(value: Any, name: str) -> list[Any]:
    if isinstance(value, str):
        items = parse_list(value)
        if items is None and _LIST_START.match(value):
            raise _broken_list(value, name)
        value = [value] if items is None else items
    if not isinstance(value, list) or not value:
        raise BadRecord(f"needs a list of one or more items in {name!r}, not {quote(value)}")
    return value


def _broken_list(text: str, name: str) -> BadRecord:
    return BadRecord(f"has a list in {name!r} that cannot be read, {quote(text)}: write it as JSON")

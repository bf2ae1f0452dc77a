"""Splits an answer's text into content, reasoning and tool calls, as it arrives."""

import json
import uuid
from types import SimpleNamespace
from typing import Any

from transformers.cli.serving.utils import get_response_template

from .protocol import Delta

_REASONING = ("reasoning_content", "thinking")
# For a model without a template of its own, which `chat_format.py` tells to write calls in this way.
CALLS_IN_TAGS = {
    "start_anchor": "<assistant>",
    "fields": {
        "tool_calls": {
            "open_pattern": r"\s*<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"content": "text"},
    },
}


def response_template(tokenizer: Any, config: Any) -> dict[str, Any] | None:
    """Transformers knows those of some models. Older releases take the model here, and newer ones its config."""
    return get_response_template(tokenizer, SimpleNamespace(config=config, model_type=config.model_type))


class Parser:
    """Everything is content."""

    reads_special_tokens = False

    def __init__(self) -> None:
        self.calls = 0

    def feed(self, text: str, delta: Delta, is_last: bool) -> None:
        delta.content += text

    def _add_call(self, function: Any, delta: Delta) -> None:
        name, arguments = function["name"], function.get("arguments", {})
        if not isinstance(name, str):
            raise TypeError("A call needs a name.")
        function = {
            "name": name,
            "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False),
        }
        delta.tool_calls.append(
            {"index": self.calls, "id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}
        )
        self.calls += 1


class JsonCallParser(Parser):
    """A grammar has made the whole answer one JSON value, which may be a call to one of these functions."""

    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self._names, self._text = names, ""

    def feed(self, text: str, delta: Delta, is_last: bool) -> None:
        self._text += text
        if not is_last:
            return
        try:
            found = json.loads(self._text)
        except (ValueError, RecursionError):  # it was cut off
            found = None
        if isinstance(found, dict) and list(found) == ["name", "arguments"] and found["name"] in self._names:
            self._add_call(found, delta)
        else:
            delta.content += self._text


class TemplateParser(Parser):
    """Transformers' parser. What it cannot parse, such as a call that was cut off, is passed on as content."""

    def __init__(self, tokenizer: Any, template: dict[str, Any], prompt: str, tools: list[dict[str, Any]]) -> None:
        super().__init__()
        self._parser = tokenizer.get_response_parser(template, prefix=prompt, tools=tools or None)
        self.reads_special_tokens = template is not CALLS_IN_TAGS or "<tool_call>" in tokenizer.all_special_tokens
        self._held = ""  # the text since anything was last passed on

    def feed(self, text: str, delta: Delta, is_last: bool) -> None:
        self._held += text
        try:
            if self._parser is not None:
                self._take(self._parser.feed(text), delta)
                self._take(self._parser.finalize()[1] if is_last else [], delta)
                return
        except (ValueError, RuntimeError, TypeError, LookupError, AttributeError):
            self._parser = None
        delta.content, self._held = delta.content + self._held, ""

    def _take(self, events: list[dict[str, Any]], delta: Delta) -> None:
        for event in events:
            name = event.get("field")
            if event["type"] == "region_close" and name == "tool_calls":
                self._add_call(event["value"]["function"], delta)
                self._held = ""
            elif event["type"] == "region_chunk" and not event.get("dirty") and (text := event.get("text")):
                delta.content += text * (name == "content")
                delta.reasoning += text * (name in _REASONING)
                self._held = self._held.partition(text)[2]

"""From a conversation and its tools to a prompt, and to the grammar that a required tool call must follow."""

import json
from contextlib import suppress
from typing import Any

from .protocol import ApiError, ChatBody, Function, Message, Tool, joined

_TOOL_INSTRUCTIONS = (
    "You can call these functions:\n{tools}\n\n"
    'To call one, answer with <tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call>. Otherwise answer as usual.'
)
_TEMPLATE_OPTIONS = ("enable_thinking", "thinking", "reasoning_effort")


def offered_tools(body: ChatBody) -> list[dict[str, Any]]:
    return [] if body.tool_choice == "none" else [tool.model_dump(exclude_none=True) for tool in body.tools or ()]


def chat_text(tokenizer: Any, body: ChatBody) -> str:
    """A chat template that knows nothing of tools gets them in the system message."""
    if not tokenizer.chat_template:
        raise ApiError(400, "This model has no chat template: use /v1/completions.", "messages")
    if unknown := set(body.chat_template_kwargs or ()) - set(_TEMPLATE_OPTIONS):
        message = f"`chat_template_kwargs` takes {', '.join(_TEMPLATE_OPTIONS)}, not {min(unknown)!r:.50}."
        raise ApiError(400, message, "chat_template_kwargs")
    tools, messages = offered_tools(body), [_for_template(message) for message in body.messages]
    if "tools" not in str(tokenizer.chat_template):
        tools, messages = [], _with_tools_as_text(messages, tools)
    try:
        return tokenizer.apply_chat_template(
            messages, tools=tools or None, add_generation_prompt=True, tokenize=False, **body.chat_template_kwargs or {}
        )
    except Exception as error:  # a template can raise anything at a conversation that it does not expect
        raise ApiError(400, f"The model's chat template refused these messages: {error}", "messages") from None


def required_call_schema(body: ChatBody) -> dict[str, Any] | None:
    """The JSON schema of the answer, if it has to be a call."""
    functions = [tool.function for tool in body.tools or ()]
    if isinstance(body.tool_choice, Tool):
        functions = [one for one in functions if one.name == body.tool_choice.function.name]
    elif body.tool_choice != "required":
        return None
    if not functions:
        raise ApiError(400, "`tool_choice` asks for a function that is not in `tools`: add it there.", "tool_choice")
    # A function's schema may refer to definitions at the top of the whole schema.
    shared = {
        section: {name: one for function in functions for name, one in _section(function, section).items()}
        for section in ("$defs", "definitions")
    }
    return {"anyOf": [_call_schema(function) for function in functions], **shared}


def _section(function: Function, name: str) -> dict[str, Any]:
    found = (function.parameters or {}).get(name)
    return found if isinstance(found, dict) else {}


def _call_schema(function: Function) -> dict[str, Any]:
    arguments = {"type": "object", "additionalProperties": False, **(function.parameters or {})}
    fields = {"name": {"const": function.name}, "arguments": arguments}
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def _for_template(message: Message) -> dict[str, Any]:
    own: dict[str, Any] = message.model_dump(exclude_none=True) | {"content": joined(message.content)}
    for call in own.get("tool_calls", ()):
        call["type"] = "function"
        with suppress(ValueError, RecursionError):  # templates expect the arguments as a dict
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return own | {"role": "system" if message.role == "developer" else message.role}


def _with_tools_as_text(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    plain = []
    for message in messages:
        calls = (f"<tool_call>{_json(call['function'])}</tool_call>" for call in message.get("tool_calls", ()))
        role, content = message["role"], message["content"] + "".join(calls)
        if role == "tool":
            role, content = "user", f"<tool_response>{content}</tool_response>"
        plain.append({"role": role, "content": content})
    if not tools:
        return plain
    system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
    instructions = _TOOL_INSTRUCTIONS.format(tools="\n".join(_json(tool["function"]) for tool in tools))
    return [{"role": "system", "content": "\n\n".join([*system, instructions])}, *plain]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)

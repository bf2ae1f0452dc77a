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


def callable_functions(body: ChatBody) -> list[Function]:
    """Those that a grammar has to allow: if a call is required, or may take the place of a formatted answer."""
    functions = [tool.function for tool in body.tools or ()]
    if isinstance(body.tool_choice, Tool):
        functions = [one for one in functions if one.name == body.tool_choice.function.name]
    if requires_call(body) and not functions:
        raise ApiError(400, "`tool_choice` asks for a function that is not in `tools`: add it there.", "tool_choice")
    is_formatted = body.response_format is not None and body.response_format.type != "text"
    return functions if requires_call(body) or (is_formatted and body.tool_choice != "none") else []


def requires_call(body: ChatBody) -> bool:
    return body.tool_choice == "required" or isinstance(body.tool_choice, Tool)


def call_schema(functions: list[Function], otherwise: dict[str, Any] | None) -> dict[str, Any]:
    """The JSON schema of a call to one of these, or of an answer in the other schema."""
    schemas = {
        str(index): {"type": "object", "additionalProperties": False, **(function.parameters or {})}
        for index, function in enumerate(functions)
    }
    options: list[dict[str, Any]] = []
    for name, function in zip(schemas, functions, strict=True):
        fields = {"name": {"const": function.name}, "arguments": {"$ref": f"#/$defs/{name}"}}
        options.append(
            {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        )
    if otherwise is not None:
        schemas["answer"] = otherwise
        options.append({"$ref": "#/$defs/answer"})
    return {"anyOf": options, "$defs": {name: _moved(one, f"#/$defs/{name}") for name, one in schemas.items()}}


def _moved(schema: Any, place: str) -> Any:
    """A schema's references start from its own top, which now lies at this place."""
    if isinstance(schema, list):
        return [_moved(one, place) for one in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {name: _moved(one, place) for name, one in schema.items()}
    is_local = isinstance(reference := schema.get("$ref"), str) and reference.startswith("#")
    return moved | {"$ref": place + schema["$ref"][1:]} if is_local else moved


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

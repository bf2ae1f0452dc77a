from types import SimpleNamespace

import pytest

from hf_specgen.serve.chat_format import chat_text
from hf_specgen.serve.parsing import CALLS_IN_TAGS, TemplateParser, response_template
from hf_specgen.serve.protocol import ChatBody, Delta

from ..project.space.stand_ins import byte_tokenizer
from .conftest import TEMPLATE
from .test_answers import TOOLS

CALL = '<tool_call>{"name": "report", "arguments": {"sky": "sun"}}</tool_call>'


def parsed(template, text, size, prompt=""):
    parser, delta = TemplateParser(byte_tokenizer(), template, prompt, TOOLS), Delta(0)
    for start in range(0, len(text), size):
        parser.feed(text[start : start + size], delta, start + size >= len(text))
    return delta.reasoning.strip(), delta.content.strip(), [call["function"] for call in delta.tool_calls]


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_reasoning_content_and_calls_are_told_apart_as_they_arrive(size):
    call = {"name": "report", "arguments": '{"sky": "sun"}'}
    qwen = response_template(byte_tokenizer(), SimpleNamespace(model_type="qwen3"))
    assert parsed(qwen, f"Hm.</think>Look.\n{CALL}", size, "<|im_start|>assistant\n<think>") == ("Hm.", "Look.", [call])
    assert parsed(CALLS_IN_TAGS, f"Look.{CALL}\n{CALL}", size) == ("", "Look.", [call, call])


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize(
    "text", ["a < b <tool", f"Look.{CALL[:25]}", "Look.<tool_call>[1]</tool_call> more", "<tool_call>{,}</tool_call>"]
)
def test_what_is_no_call_stays_content(text, size):
    assert parsed(CALLS_IN_TAGS, text, size) == ("", text, [])


def test_tools_reach_the_model_whether_its_template_knows_them_or_not():
    call = {"function": {"name": "report", "arguments": '{"sky": "sun"}'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "ok"},
    ]
    body, tokenizer = ChatBody(messages=messages, tools=TOOLS), byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    text = chat_text(tokenizer, body)
    assert text.startswith("<system>Be brief.\n\nYou can call")
    assert text.endswith(f"<assistant>{CALL}<user><tool_response>ok</tool_response><assistant>")
    tokenizer.chat_template = "{{ tools[1].function.name }} {{ messages[1].tool_calls[0].function.arguments.sky }}"
    assert chat_text(tokenizer, body) == "warn sun"

"""What the official client gets, against plain `generate`."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
import torch

from .conftest import chat, plain_text, plain_tokens

WEATHER = {"type": "object", "properties": {"sky": {"enum": ["sun", "rain"]}}, "required": ["sky"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": WEATHER}} for name in ("report", "warn")]


def only_letters(server):
    return {str(token): 100 for token in server.tokenizer.encode("abcdefghijklmnop")}


def test_a_chat_whole_and_streamed(server):
    whole = chat(server.client, model="org/tiny")
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (plain_text(server), "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (22, 20, 42)
    *chunks, last = chat(server.client, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == plain_text(server)
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage.total_tokens, last.usage.prompt_tokens_details.cached_tokens) == ([], 42, 21)
    assert (
        [model.id for model in server.client.models.list()]
        == [server.client.models.retrieve("tiny").id]
        == ["org/tiny"]
    )


def test_completions_of_strings_and_of_ids(server):
    ids, create = [server.tokenizer.encode(text) for text in ("one", "three")], server.client.completions.create
    answers = [server.model.generate(torch.tensor([one]), max_new_tokens=9)[0, len(one) :] for one in ids]
    texts = server.tokenizer.batch_decode(answers, skip_special_tokens=True)
    for prompt in (["one", "three"], ids):
        found = create(model="", prompt=prompt, max_tokens=9, n=2)
        assert [choice.text for choice in found.choices] == [texts[0], texts[0], texts[1], texts[1]]
        assert found.usage.prompt_tokens == 8
    assert (
        "".join(one.choices[0].text for one in create(model="", prompt=ids[0], max_tokens=9, stream=True, echo=True))
        == "one" + texts[0]
    )


def test_sixteen_clients_each_get_their_own_text_and_a_seed_repeats(server):
    texts = [f"Question {number} " * (1 + number % 5) for number in range(16)]

    def ask(text):
        seeded = chat(server.client, text, temperature=0.8, top_p=0.9, seed=5)
        return [one.choices[0].message.content for one in (chat(server.client, text, temperature=0), seeded)]

    with ThreadPoolExecutor(16) as clients:
        found = list(clients.map(ask, texts))
    for text, (greedy, seeded) in zip(texts, found, strict=True):
        torch.manual_seed(5)
        assert seeded == plain_text(server, text, do_sample=True, temperature=0.8, top_p=0.9, top_k=0)
        assert greedy == plain_text(server, text)


def test_the_choices_of_one_request_differ(server):
    assert len({one.message.content for one in chat(server.client, n=3, temperature=1, seed=1).choices}) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_is_never_sent(server, stream):
    options = {"logit_bias": only_letters(server), "frequency_penalty": 1}
    text = chat(server.client, **options).choices[0].message.content
    stop = text[8:11]
    found = chat(server.client, **options, stop=[stop, text[2:4] + "Z"], stream=stream)
    choices = [chunk.choices[0] for chunk in found] if stream else found.choices
    assert "".join((one.delta if stream else one.message).content or "" for one in choices) == text[: text.index(stop)]
    assert choices[-1].finish_reason == "stop"
    assert stream or found.usage.completion_tokens == text.index(stop) + 3


def test_the_end_token_stops_an_answer(server):
    (choice,) = chat(server.client, logit_bias={"0": 100}).choices
    assert (choice.message.content, choice.finish_reason) == ("", "stop")


def test_penalties_follow_openais_formula(server):
    def penalise(ids, scores):
        answer = ids[0, 22:].tolist()
        for token in set(answer):
            scores[0, token] -= -0.5 * answer.count(token) - 1.5
        return scores

    found = chat(server.client, frequency_penalty=-0.5, presence_penalty=-1.5).choices[0].message.content
    assert found == plain_text(server, logits_processor=[penalise]) != plain_text(server)


def test_logprobs_are_the_models_own_also_for_drafted_tokens(server):
    tokens, prompt = plain_tokens(server), server.tokenizer.encode("<user>Hello<assistant>")
    expected = server.model(torch.tensor([prompt + tokens])).logits[0, 21:-1].log_softmax(dim=-1).topk(3).values
    for _ in range(2):
        found = chat(server.client, logprobs=True, top_logprobs=3).choices[0]
        entries = found.logprobs.content
        torch.testing.assert_close(
            torch.tensor([[top.logprob for top in one.top_logprobs] for one in entries]), expected, atol=1e-4, rtol=0
        )
        assert [one.logprob for one in entries] == [one.top_logprobs[0].logprob for one in entries]
        assert bytes(byte for one in entries for byte in one.bytes).decode(errors="replace") == found.message.content
    old = server.client.completions.create(model="", prompt=prompt, max_tokens=20, logprobs=0).choices[0].logprobs
    assert old.token_logprobs == pytest.approx(expected[:, 0].tolist(), abs=1e-4)


def test_a_response_format(server):
    class Weather(pydantic.BaseModel):
        is_wet: bool

    messages = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    found = server.client.chat.completions.parse(model="", messages=messages, response_format=Weather)
    assert isinstance(found.choices[0].message.parsed, Weather)
    assert chat(server.client, response_format={"type": "json_object"}).choices[0].message.content.startswith("{")


def test_a_prediction_is_counted(server):
    options = {"logit_bias": only_letters(server), "frequency_penalty": 1}
    text = chat(server.client, **options).choices[0].message.content
    found = chat(server.client, **options, prediction={"type": "content", "content": text + "XYZ"})
    details = found.usage.completion_tokens_details
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (20, 3)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "warn"}}])
def test_a_required_tool_call_and_the_turn_after_it(server, choice):
    options = {"tools": TOOLS, "max_tokens": 80}
    (found,) = chat(server.client, tool_choice=choice, **options).choices
    (call,) = found.message.tool_calls
    assert (found.finish_reason, found.message.content) == ("tool_calls", None)
    assert call.function.name == "warn" or choice == "required"
    assert json.loads(call.function.arguments)["sky"] in ("sun", "rain")
    deltas = [chunk.choices[0].delta for chunk in chat(server.client, tool_choice=choice, stream=True, **options)]
    assert [own.function.arguments for delta in deltas for own in delta.tool_calls or ()] == [call.function.arguments]
    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    later = chat(server.client, [{"role": "user", "content": "Hello"}, found.message, result], tools=TOOLS)
    assert later.usage.prompt_tokens_details.cached_tokens > 300


def test_each_tools_references_stay_its_own(server):
    def tool(value):
        fields = {"x": {"$ref": "#/$defs/X"}, "y": {"$ref": "#/properties/x"}}
        schema = {"properties": fields, "required": list(fields), "$defs": {"X": {"const": value}}}
        return {"type": "function", "function": {"name": str(value), "parameters": schema}}

    options = {"tools": [tool(1), tool(2)], "tool_choice": "required", "max_tokens": 60}
    choices = chat(server.client, **options, n=12, temperature=2, seed=0).choices
    calls = {(call.function.name, call.function.arguments) for one in choices for call in one.message.tool_calls}
    assert calls == {("1", '{"x": 1, "y": 1}'), ("2", '{"x": 2, "y": 2}')}


def test_with_tools_and_a_format_an_answer_is_either(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "yes", "schema": {"const": [1]}}}
    choices = chat(
        server.client, tools=TOOLS, response_format=wanted, max_tokens=60, n=12, temperature=2, seed=0
    ).choices
    assert {(one.finish_reason, one.message.content) for one in choices} == {("stop", "[1]"), ("tool_calls", None)}


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"model": "gpt-4"}, 404, "ask for 'org/tiny'"),
        ({"messages": []}, 400, "`messages`"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "`messages.0.content"),
        ({"temperature": -1}, 400, "`temperature`"),
        ({"max_tokens": 0}, 400, "`max_tokens`"),
        ({"max_tokens": 1010}, 400, "do not fit in the model's context, which holds 1,024"),
        ({"text": "x" * 2000}, 400, "context_length_exceeded"),
        ({"text": "x" * 200_000}, 400, "far more than"),
        ({"text": "x" * 5_000_000}, 413, "4 MiB"),
        ({"n": 129}, 400, "`n`"),
        ({"logit_bias": {"999": 1}}, 400, "from 0 to 256"),
        ({"top_logprobs": 2}, 400, "needs `logprobs`"),
        ({"tool_choice": "required"}, 400, "not in `tools`"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, 400, "compiled"),
        ({"prediction": {"type": "content", "content": "x" * 140_000}}, 400, "At most 131,072"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": "x"}}}, 400, "not 'chat_template'"),
    ],
    ids=lambda value: str(value)[:30],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_is_refused_in_openais_form(server, options, status, words, stream):
    with pytest.raises(openai.APIStatusError) as refusal:
        chat(server.client, **options, stream=stream)
    assert (refusal.value.status_code, refusal.value.type) == (status, "invalid_request_error")
    assert words in str(refusal.value.body)


@pytest.mark.parametrize("options", [{"prompt": ""}, {"prompt": []}, {"prompt": [999]}, {"prompt": "a", "suffix": "b"}])
def test_a_bad_completion(server, options):
    with pytest.raises(openai.BadRequestError):
        server.client.completions.create(model="", **options)

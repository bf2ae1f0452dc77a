"""Rows that advance at their own pace, beside a streamer or criteria that expect whole columns."""

import time

import pytest
import torch
import transformers

from hf_specgen import load_drafter
from hf_specgen.kernels.cpu import host

from ..support.oracle import Oracle, assert_same_output, left_padding
from ..support.releases import CACHE
from ..support.scripted import ScriptedDrafter
from ..support.tiny import random_prompts, shared_model, tiny_model
from .contract.test_inputs_and_outputs import Recorder

BATCH = random_prompts([12, 3, 7])


def with_one_fast_row(model, arguments, count=24):
    """Compares a call with the plain one, while row 0 has every draft accepted and the others have none."""
    options = {**BATCH, "max_new_tokens": count, "return_dict_in_generate": True}
    texts = model.generate(**options).sequences[:, 12:].tolist()
    plain = model.generate(**options, **arguments())
    output = model.generate(**options, **arguments(), assistant_model=ScriptedDrafter(model, [texts[0], [], []], 1))
    assert_same_output(output, plain, padding=left_padding(BATCH["attention_mask"]))
    stats = output.speculation
    assert stats.in_step is None
    assert len(stats.rounds[1].tokens[0]) > 1 == len(stats.rounds[1].tokens[1])
    for row, text in enumerate(output.sequences[:, 12:].tolist()):
        counted = [token for one in stats.rounds for token in one.tokens.get(row, [])]
        assert counted + [0] * (len(text) - len(counted)) == text
    return output


def test_a_streamer_gets_the_plain_columns(llama):
    streams = []
    end = llama.generate(**BATCH, max_new_tokens=6)[2, -1].item()
    with_one_fast_row(llama, lambda: streams.append(Recorder()) or {"streamer": streams[-1], "eos_token_id": end})
    assert streams[1] == streams[0]


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "deepseek_v3"])
@pytest.mark.parametrize("eos", [None, 2])
def test_a_custom_criterion_gets_the_plain_calls_and_cuts_a_row_that_ran_ahead(model_type, eos):
    logs = []

    def arguments():
        logs.append(log := [])

        def criterion(ids, _scores):
            log.append(ids.tolist())
            return torch.tensor([5, 150, 9]) <= len(log)

        return {"stopping_criteria": [criterion], "eos_token_id": eos}

    with_one_fast_row(shared_model(model_type), arguments, count=200)
    assert logs[1] == logs[0]


def test_max_time_ends_all_rows_at_one_column(llama, monkeypatch):
    streams = []
    monkeypatch.setattr(time, "time", lambda: len(streams[-1]))  # a second for each column
    output = with_one_fast_row(llama, lambda: streams.append(Recorder()) or {"streamer": streams[-1], "max_time": 6.5})
    assert output.sequences.shape[1] < 24


def test_an_error_leaves_a_sliding_cache_that_can_be_continued():
    model = shared_model("gemma3_text")
    expected, cache = model.generate(**BATCH, max_new_tokens=300), transformers.DynamicCache(config=model.config)
    drafter = ScriptedDrafter(model, [expected[0, 12:].tolist(), [], []], 1)

    def criterion(ids, _scores):
        return torch.tensor([1 / (ids.shape[1] - 70) > 1] * 3)

    with pytest.raises(ZeroDivisionError):
        model.generate(
            **BATCH, max_new_tokens=300, assistant_model=drafter, stopping_criteria=[criterion], **{CACHE: cache}
        )
    mask = torch.nn.functional.pad(BATCH["attention_mask"], (0, 58), value=1)
    assert torch.equal(
        model.generate(expected[:, :70], attention_mask=mask, max_new_tokens=9, **{CACHE: cache}), expected[:, :79]
    )


@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3"])
def test_an_interrupt_leaves_the_cache_at_the_last_streamed_column(model_type):
    class Impatient(Recorder):
        def put(self, tokens):
            super().put(tokens)
            if len(self) == 5:
                raise KeyboardInterrupt

    model, cache = shared_model(model_type), transformers.DynamicCache()
    drafter = ScriptedDrafter(model, model.generate(**BATCH, max_new_tokens=20)[:, 12:].tolist(), 1, shape="chain")
    with pytest.raises(KeyboardInterrupt):
        model.generate(**BATCH, max_new_tokens=20, assistant_model=drafter, streamer=Impatient(), **{CACHE: cache})
    assert cache.get_seq_length() == 12 + 4 - 1


def own_processor(ids, scores):
    return scores


@pytest.mark.parametrize(
    ("model_type", "options", "words"),
    [
        ("llama", {"output_scores": True}, "`output_scores`"),
        ("llama", {"output_hidden_states": True}, "`output_hidden_states`"),
        ("llama", {"logits_processor": [own_processor]}, "own_processor"),
        (
            "llama",
            {"max_new_tokens": 600, "stopping_criteria": [lambda ids, _: ids[:, 0] < ids.shape[1] * 4]},
            "positions",
        ),
        ("bloom", {}, "only chains"),
    ],
)
def test_the_statistics_say_what_keeps_rows_in_step(model_type, options, words):
    model = shared_model(model_type)
    assert words in Oracle("scripted").check(model, BATCH, **options).speculation.in_step
    assert Oracle("scripted").check(model, random_prompts(), **options).speculation.in_step is None


def test_tokens_per_row_pass_does_not_grow_with_the_batch(llama):
    options = {**BATCH, "max_new_tokens": 21, "return_dict_in_generate": True}
    alone = llama.generate(**options, assistant_model=load_drafter(llama, budget=1)).speculation
    assert (alone.tokens_per_pass, alone.tokens_per_row_pass) == (3, 1)
    drafter = ScriptedDrafter(
        llama, [llama.generate(**options).sequences[0, 12:].tolist(), [], []], 1, budget=5, shape="chain"
    )
    stats = llama.generate(**options, assistant_model=drafter).speculation
    assert stats.tokens_per_row_pass == drafter.stats.tokens_per_row_pass == 63 / (5 + 21 + 21)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.slow
def test_a_seed_repeats_whatever_is_drafted(dtype, rows):
    if dtype != torch.float32 and host.vector_lanes() is None:
        pytest.skip("in 16 bits this rests on the CPU kernels")
    model, texts, ends = tiny_model(head_dim=64).to(dtype), set(), set()
    options = {"do_sample": True, "temperature": 0.6, "num_return_sequences": rows, "max_new_tokens": 60}
    drafters = [load_drafter(model, budget=1), *[load_drafter(model)] * 2, load_drafter(model, model, budget=40)]
    for drafter in [*drafters, *[load_drafter(model, budget=9)] * 2]:
        transformers.set_seed(0)
        output = model.generate(**random_prompts([40]), **options, eos_token_id=2, assistant_model=drafter)
        texts.add(str(output.tolist()))
        ends.add(torch.rand(()).item())
    assert len(texts) == len(ends) == 1
    assert len({tuple(row) for row in output.tolist()}) == rows
    assert drafter.stats.accepted > 0

"""Reading a value from a tensor makes the host wait for an accelerator. A CPU can count them."""

import warnings
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from hf_specgen import load_drafter
from hf_specgen.core.top_k import argmax_and_top_k
from hf_specgen.engine import Engine

from ..support.tiny import random_prompts, tiny_model

READS = {"cpu", "tolist", "item", "equal", "nonzero", "__bool__", "__int__", "__float__", "__index__"}


class Waits(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        self.count += function.__name__ in READS
        return function(*args, **(kwargs or {}))


def waits_of_rounds(monkeypatch, model, batch, count):
    marks, run = [], Engine.step
    drafter = load_drafter(model, budget=8, kernels=False)
    model.generate(**batch, max_new_tokens=40, assistant_model=drafter)
    monkeypatch.setattr(Engine, "step", lambda engine: marks.append(count()) or run(engine))
    yield
    output = model.generate(
        **batch, max_new_tokens=40, eos_token_id=2, assistant_model=drafter, return_dict_in_generate=True
    )
    assert output.speculation.accepted > 10
    yield [after - before for before, after in pairwise(marks[1:])]  # the first step is the prefill


@pytest.mark.parametrize("lengths", [[12], [12, 7]])
def test_a_greedy_round_waits_once(monkeypatch, llama, lengths):
    waits = Waits()
    steps = waits_of_rounds(monkeypatch, llama, random_prompts(lengths), lambda: waits.count)
    next(steps)
    with waits:
        counts = next(steps)
    assert max(counts) > 0
    assert sum(count > 1 for count in counts) <= len(lengths) - 1  # a row's last token meets the stock criteria


@pytest.mark.gpu
def test_a_greedy_round_waits_once_on_cuda(monkeypatch):
    prompt = {name: value.cuda() for name, value in random_prompts().items()}
    with warnings.catch_warnings(record=True, action="always") as caught:
        steps = waits_of_rounds(monkeypatch, tiny_model().cuda(), prompt, lambda: len(caught))
        next(steps)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            assert set(next(steps)) == {1}
        finally:
            torch.cuda.set_sync_debug_mode("default")


@given(size=st.sampled_from([1, 5, 96, 20_001]), levels=st.sampled_from([2, 5000, 10**6]), has_nan=st.booleans())
def test_the_fetched_argmax_is_right_or_is_marked_as_unknown(size, levels, has_nan):
    logits = torch.randint(levels, (2, 3, size), generator=torch.Generator().manual_seed(size)).float()
    if has_nan:
        logits[0, 1, size // 2] = torch.nan
    found = torch.tensor(argmax_and_top_k(logits.flatten(0, 1))[0]).view(2, 3)
    assert ((found == logits.argmax(dim=-1)) | (found == -1)).all()
    assert (found[1] >= 0).all() or levels == 2 or size == 1

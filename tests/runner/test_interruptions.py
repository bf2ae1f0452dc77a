"""Ctrl-C, or running out of memory, at any line that moves keys and values."""

import copy
import sys

import pytest
import torch
from transformers import DynamicCache

from hf_specgen.runner import cache_transfer, flat_batch, kv_pool, padded_batch, padded_cache

from ..support.releases import CACHE
from ..support.scripted import ScriptedDrafter
from ..support.tiny import random_prompts, tiny_model

LAYERS = ["full_attention", "sliding_attention"]
FILES = {module.__file__ for module in (cache_transfer, flat_batch, kv_pool, padded_batch, padded_cache)}


class Interrupter:
    """Notes each line of `FILES` that runs, with its count so far, and raises at one of them."""

    def __init__(self, at=None):
        self.at, self.counts = at, {}

    def __call__(self, frame, event, _argument):
        if frame.f_code.co_filename not in FILES:
            return None
        if event == "line":
            line = (frame.f_code.co_filename, frame.f_lineno)
            self.counts[line] = self.counts.get(line, 0) + 1
            if (line, self.counts[line]) == self.at:
                raise KeyboardInterrupt
        return self

    def run(self, function):
        before = sys.gettrace()
        sys.settrace(self)
        try:
            function()
        finally:
            sys.settrace(before)


@pytest.mark.parametrize("stride", [25, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_padded", [False, True])
def test_the_callers_cache_keeps_its_text_and_stays_usable(is_padded, stride, monkeypatch):
    for module, name in ((kv_pool, "SPARE_SLOTS"), (padded_cache, "SPARE_COLUMNS")):
        monkeypatch.setattr(module, name, 2)  # so that the buffers have to grow
    model, inputs = tiny_model("gemma3_text", num_hidden_layers=2, layer_types=LAYERS), random_prompts([12, 10])
    options = {**inputs, "max_new_tokens": 6, "return_dict_in_generate": True}
    plain, earlier, whole = model.generate(**options), DynamicCache(config=model.config), DynamicCache()
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 6), value=1)
    with torch.no_grad():
        for cache, end in ((earlier, 5), (whole, 18)):
            positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, :end]
            model(plain.sequences[:, :end], attention_mask=mask[:, :end], position_ids=positions, **{CACHE: cache})
    if is_padded:
        monkeypatch.setattr("hf_specgen.runner.batch_kinds._allows_flat", lambda *_: False)

    def attempt(interrupter):
        cache, drafter = copy.deepcopy(earlier), ScriptedDrafter(model, plain.sequences[:, 12:].tolist(), budget=4)
        drafter.runner_for(model).release()
        try:
            interrupter.run(lambda: model.generate(**options, assistant_model=drafter, **{CACHE: cache}))
        except KeyboardInterrupt:
            return cache
        return None

    attempt(Interrupter())  # the probes
    attempt(counter := Interrupter())
    places = [(line, count) for line, total in counter.counts.items() for count in sorted({min(2, total), total})]
    assert len(places) > 100
    for place in places[::stride]:
        cache = attempt(Interrupter(place))
        (length,) = {int(layer.get_seq_length()) for layer in cache.layers}
        assert length >= 5, place
        for layer, expected in zip(cache.layers, whole.layers, strict=True):
            held = min(length, 7) if layer.is_sliding else length
            for name in ("keys", "values"):
                found, wanted = getattr(layer, name), getattr(expected, name)[:, :, length - held : length]
                real = mask[:, None, length - held : length, None]
                torch.testing.assert_close(found * real, wanted * real, atol=1e-3, rtol=1e-3, msg=str(place))

"""Runs one call with and without a drafter, and compares everything that comes back."""

import copy
import itertools

import pytest
import torch

import hf_specgen
from hf_specgen.hf.config import layer_count
from hf_specgen.hf.placement import generating_model

from .networks import Tips, network_drafter
from .releases import CACHE
from .scripted import ScriptedDrafter


def blurred(model, noise=0.03):
    """A draft model that is often right."""
    draft, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    for weight in draft.parameters():
        if weight.ndim > 1:
            weight.data += noise * weight.std() * torch.randn(weight.shape, generator=generator)
    return draft


def _from_model(make, **options):
    return lambda model, texts: hf_specgen.load_drafter(model, make(model), **options)


def _from_network(method, **options):
    def make(model, texts):
        drafter = network_drafter(method, model, list(range(4, 90)), taps=[2], budget=8, **options)
        drafter.begin = Tips(drafter, texts)
        return drafter

    return make


# Every lossless drafter belongs here. Each is made from the model and the new tokens of plain decoding.
DRAFTERS = {
    "retrieval": lambda model, texts: hf_specgen.load_drafter(model, budget=12),
    "echo": lambda model, texts: hf_specgen.load_drafter(model, "echo", budget=8, exit_layer=2, buffer=2),
    "echo-path": lambda model, texts: hf_specgen.load_drafter(
        model, "echo", budget=6, exit_layer=layer_count(model), rule="path"
    ),
    "self": lambda model, texts: hf_specgen.load_drafter(model, "self", budget=8),
    "perfect-model": _from_model(copy.deepcopy, budget=12),
    "fair-model-chain": _from_model(blurred, budget=4, shape="chain"),
    "dflash": _from_network("dflash"),
    "dels-retrieval": _from_network("dels", retrieval=True),
    "dflash2": _from_network("dflash2"),
    "dspark": _from_network("dspark"),
    "eagle3": _from_network("eagle3"),
    "specblock-adapting": _from_network("specblock", adapt=True),
    "hspec": _from_network("hspec"),
    "flexdraft": _from_network("flexdraft", mode="parallel"),
    "scripted": lambda model, texts: ScriptedDrafter(model, texts),
    "useless": lambda model, texts: ScriptedDrafter(model, texts, quality=0, shape="chain"),
}
NETWORKS = ("dflash", "dels-retrieval", "dflash2", "dspark", "eagle3", "specblock-adapting", "hspec", "flexdraft")
# The types of model that a drafter refuses, because it could not read their keys.
_NO_ROTARY_KEYS = ("gpt2", "gpt_neo", "bloom", "mpt", "mamba2", "opt", "gptj")
UNREADABLE = {
    "hspec": _NO_ROTARY_KEYS,
    "flexdraft": (*_NO_ROTARY_KEYS, "qwen3_next", "qwen3_5_text", "lfm2", "gemma3_text"),
}


class Oracle:
    def __init__(self, drafter_name, plain_outputs=None, stand_in=None):
        """`plain_outputs` are shared with the oracles that make the same calls with other drafters."""
        self.name, self._calls, self._stand_in = drafter_name, itertools.count(), stand_in
        self._plain_outputs = {} if plain_outputs is None else plain_outputs

    def check(self, model, arguments, *, accepts=True, fallback=None, generate=None, **more):
        """`arguments` may be a function, so that each call gets its own processors, cache or streamer."""

        def run(**extra):
            fresh = arguments() if callable(arguments) else arguments
            torch.manual_seed(7)
            return (generate or model.generate)(
                **{"max_new_tokens": 24, "return_dict_in_generate": True, **fresh, **more, **extra}
            )

        call = next(self._calls)
        if call not in self._plain_outputs or callable(arguments) or generate:  # those may watch the plain call
            self._plain_outputs[call] = run()
        plain = self._plain_outputs[call]
        if self.name in NETWORKS and model.config.is_encoder_decoder:
            with pytest.raises(ValueError, match="needs a decoder-only model"):
                DRAFTERS[self.name](model, [])
            return plain
        given = {} if model.config.is_encoder_decoder else arguments() if callable(arguments) else arguments
        padding = left_padding(given["attention_mask"]) if "attention_mask" in given else None
        prompt_length = given["input_ids"].shape[1] if "input_ids" in given else int(model.config.is_encoder_decoder)
        texts = plain.sequences[:, prompt_length:].tolist()
        drafter = self.drafter_for(model, texts)
        if fallback:
            with pytest.warns(hf_specgen.FallbackWarning, match=fallback):
                output = run(assistant_model=drafter)
            assert fallback in output.speculation.fallback
            assert_same_output(output, plain, caches=False)
            return output

        # Retrieval has little to go on in a random model's first answer, so it gets a second call.
        for _ in range(2 if self.name.startswith(("retrieval", "echo")) else 1):
            output = run(assistant_model=drafter)
            assert_same_output(output, plain, padding=padding)
        stats = output.speculation
        assert (stats.fallback, stats.lossless) == (None, True)
        if self._stand_in is not None:
            self._check_replays(drafter.runner_for(generating_model(model)), stats)
            accepts = accepts and self.name not in NETWORKS  # on the device they get no tips
        if self.name == "useless":
            assert stats.accepted == 0 or len(texts) > 1  # padding is drafted by the engine itself
        elif accepts:
            assert stats.accepted > 0
        return output

    def drafter_for(self, model, texts):
        if model.config.model_type in UNREADABLE.get(self.name, ()):
            with pytest.raises(ValueError, match="keys"):
                DRAFTERS[self.name](model, texts)
            pytest.skip("refused, as it should be")
        return DRAFTERS[self.name](model, texts)

    def _check_replays(self, runner, stats):
        """A fault in a graph would only make the call run eagerly, so that has to be ruled out."""
        reasons = runner.refusals.reasons
        assert not [reason for reason in reasons if reason.startswith(("recording failed", "a replay gave"))]
        assert self._stand_in.counts["replays"] or reasons or stats.passes == 1 or runner.setup.compiled


def left_padding(mask):
    return (mask.cumsum(dim=1) == 0).sum(dim=1)


def assert_same_output(output, plain, caches=True, padding=None):
    assert type(output) is type(plain)
    assert list(output.keys()) == list(plain.keys())
    assert output.sequences.tolist() == plain.sequences.tolist()
    for name in plain.keys() - {"sequences", CACHE}:
        torch.testing.assert_close(output[name], plain[name], atol=1e-3, rtol=1e-3)
    if caches:
        assert_same_cache(output[CACHE], plain[CACHE], padding)


def assert_same_cache(cache, plain, padding=None):
    """Except under each row's left `padding`, which nothing attends to and a flat pass never computes."""
    assert type(cache) is type(plain)
    cache, plain = (getattr(one, "self_attention_cache", one) for one in (cache, plain))
    for layer, expected in zip(cache.layers, plain.layers, strict=True):
        assert type(layer) is type(expected)
        assert not getattr(layer, "record_past", False)
        if hasattr(expected, "get_seq_length"):
            assert int(layer.get_seq_length()) == int(expected.get_seq_length())
        for name in ("keys", "values", "conv_states", "recurrent_states"):
            found, wanted = getattr(layer, name, None), getattr(expected, name, None)
            if getattr(expected, "max_cache_len", None) and name in ("keys", "values"):
                found, wanted = (part[:, :, : int(expected.get_seq_length())] for part in (found, wanted))
            if padding is not None and name in ("keys", "values") and wanted is not None and wanted.ndim == 4:
                columns = torch.arange(int(expected.get_seq_length()), device=wanted.device)[-wanted.shape[2] :]
                found, wanted = (part * (columns >= padding[:, None])[:, None, :, None] for part in (found, wanted))
            torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)

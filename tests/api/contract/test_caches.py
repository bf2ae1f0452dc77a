import copy

import pytest
import torch
from transformers import Cache, DynamicCache, StaticCache, cache_utils

import hf_specgen
from hf_specgen.hf import generate_call
from hf_specgen.runner import capabilities

from ...support.oracle import Oracle
from ...support.releases import CACHE, is_before
from ...support.tiny import random_prompts, shared_model

PROMPT = random_prompts()
CACHES = {
    "dynamic": lambda model: DynamicCache(config=model.config),
    "unconfigured": lambda model: DynamicCache(),
    "static": lambda model: StaticCache(model.config, max_cache_len=80),
}


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
@pytest.mark.parametrize("lengths", [[12], [12, 5]])
def test_three_turns_on_one_cache(oracle, model_type, kind, lengths):
    """Plain, then with the drafter, then plain again on the cache that was handed back."""
    model, inputs = shared_model(model_type), random_prompts(lengths)
    options = {"max_new_tokens": 6, "return_dict_in_generate": True}

    def next_turn(earlier):
        ids = torch.cat([earlier.sequences, torch.full((len(lengths), 3), 9)], dim=1)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, ids.shape[1] - 12), value=1)
        return {"input_ids": ids, "attention_mask": mask, CACHE: copy.deepcopy(earlier[CACHE])}

    first = model.generate(**inputs, **options, **{CACHE: CACHES[kind](model)})
    second = oracle.check(model, lambda: next_turn(first))
    third = model.generate(**next_turn(second), **options)
    assert torch.equal(third.sequences, model.generate(**{**next_turn(second), CACHE: None}, **options).sequences)


@pytest.mark.every_drafter
def test_a_cache_passed_with_only_the_new_tokens(oracle, llama):
    def arguments():
        cache = llama(PROMPT["input_ids"][:, :4], use_cache=True)[CACHE]
        return {**PROMPT, "input_ids": PROMPT["input_ids"][:, 4:], CACHE: cache}

    with torch.no_grad():
        oracle.check(llama, arguments, max_new_tokens=60)


def test_the_callers_cache_is_filled_without_a_return_dict(llama):
    cache = DynamicCache()
    llama.generate(
        **PROMPT, **{CACHE: cache}, max_new_tokens=9, assistant_model=hf_specgen.load_drafter(llama, budget=4)
    )
    assert cache.get_seq_length() == 20


@pytest.mark.parametrize("model_type", ["llama", "mistral", "bloom"])
def test_a_static_cache_by_name(oracle, model_type):
    fallback = "cannot be rewound" if model_type == "bloom" and is_before("5.24") else None
    oracle.check(shared_model(model_type), PROMPT, cache_implementation="static", fallback=fallback)


@pytest.mark.parametrize("model_type", ["lfm2", "qwen3_next"])
def test_a_static_cache_on_a_hybrid_model_runs_plain(model_type):
    Oracle("scripted").check(shared_model(model_type), PROMPT, cache_implementation="static", fallback="be rewound")


def test_far_past_a_sliding_window(oracle):
    oracle.check(shared_model("gemma3_text"), random_prompts([12, 3]), max_new_tokens=170)


@pytest.mark.skipif(not hasattr(cache_utils, "Fp8QuantizedLayer"), reason="older quantised caches need more packages")
def test_a_quantised_cache_runs_plain(oracle, llama):
    def arguments():
        return {**PROMPT, CACHE: Cache(layers=[cache_utils.Fp8QuantizedLayer() for _ in range(4)])}

    oracle.check(llama, arguments, fallback="cannot be rewound")


def test_an_offloaded_cache_is_refused(llama):
    """Offloading needs a GPU, so only the decision is tested."""
    call = generate_call.prepare_own_call(llama, [[5, 6]])
    call.cache.offloading = True
    with pytest.raises(capabilities.Unsupported, match="offloaded"):
        capabilities.check_call(call)

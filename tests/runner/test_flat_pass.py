import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from hf_specgen import load_drafter
from hf_specgen.core.tree import Tree
from hf_specgen.runner import ModelRunner, flat_pass
from hf_specgen.runner.batch import Nodes
from hf_specgen.runner.flat_batch import FlatBatch

from ..support.oracle import Oracle
from ..support.tiny import random_prompts, shared_model, tiny_model


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("backend", ["sdpa", "eager"])
def test_prompts_in_chunks(model_type, backend, monkeypatch):
    model = shared_model(model_type, backend)
    assert ModelRunner.of(model).supports(FlatBatch)
    monkeypatch.setattr(flat_pass, "MASKED_QUERIES", 24)
    monkeypatch.setattr("hf_specgen.api.engines.PREFILL_TOKENS", 60)
    stats = Oracle("scripted").check(model, random_prompts([130, 2, 47, 9]), max_new_tokens=12).speculation
    assert list(stats.rounds[0].tokens) == [0, 1, 2]  # the last one was still being read
    assert stats.layer_passes > 4 * stats.passes


def test_preparing_a_pass_builds_nothing_that_grows_with_the_context(llama):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            sizes.append(result.numel())
            return result

    for context in (10, 400):
        batch = ModelRunner.of(llama).open_empty()
        batch.append({batch.add([5] * context, 500): [] for _ in range(3)})
        segments = batch.segments({key: Nodes.all(Tree.chain([6] * (key + 4))) for key in range(3)}, {})
        with Sizes():
            inputs, _ = batch.prepare(segments)
        assert inputs["input_ids"].shape == (1, 4 + 5 + 6)
    assert 0 < max(sizes) <= 15 * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_mixes_neighbouring_tokens_outside_attention_is_not_flat(dtype):
    class Leaky(transformers.models.llama.modeling_llama.LlamaMLP):
        def forward(self, states):
            return super().forward(states + states[:, :1] * (states.shape[1] > 6))

    model = tiny_model().to(dtype)
    model.model.layers[0].mlp.__class__ = Leaky
    assert not ModelRunner.of(model).supports(FlatBatch)


def test_a_window_that_only_the_cache_applies_is_not_applied_to_the_prompt():
    model = tiny_model(sliding_window=16)
    assert not ModelRunner.of(model).supports(FlatBatch)
    Oracle("scripted").check(model, random_prompts([40]), output_logits=True)


@pytest.mark.parametrize("lengths", [[12], [12, 5]])
def test_a_nan_in_one_call_does_not_reach_the_next(lengths):
    model = tiny_model()
    model.model.embed_tokens.weight.data[3] = torch.nan
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.nan_to_num())
    drafter = load_drafter(model, "echo", budget=8, kernels=False, remember=False)
    model.generate(torch.full((2, 60), 3), max_new_tokens=3, assistant_model=drafter)
    options = {**random_prompts(lengths), "max_new_tokens": 20, "suppress_tokens": [3]}
    assert torch.equal(model.generate(**options, assistant_model=drafter), model.generate(**options))

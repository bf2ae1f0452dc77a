import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_specgen import load_drafter
from hf_specgen.core.tree import Tree
from hf_specgen.hf import generate_call
from hf_specgen.runner import ModelRunner
from hf_specgen.runner.flat_batch import FlatBatch
from hf_specgen.runner.padded_batch import PaddedBatch
from hf_specgen.runner.probe import read_prompts

from ..support.oracle import Oracle
from ..support.releases import CACHE
from ..support.tiny import random_prompts, tiny_model

MODELS = {name: tiny_model(name) for name in ("llama", "gemma3_text")}


@st.composite
def trees(draw):
    tree = Tree.root(draw(st.integers(4, 95)))
    for size in range(1, draw(st.integers(1, 16))):
        tree.add(draw(st.integers(max(0, size - 3), size - 1)), draw(st.integers(4, 95)))
    return tree


def path_to(tree, node):
    return [*path_to(tree, tree.parents[node]), node] if node else [0]


@given(
    name=st.sampled_from(list(MODELS)),
    lengths=st.lists(st.sampled_from([1, 4, 45]), min_size=1, max_size=3),
    rounds=st.lists(st.lists(trees(), min_size=3, max_size=3), min_size=1, max_size=3),
    kernels=st.booleans(),
    flat=st.booleans(),
)
@settings(max_examples=30)
@torch.no_grad()
def test_each_node_has_the_logits_of_a_plain_pass_over_its_path(name, lengths, rounds, kernels, flat):
    model = MODELS[name]
    call = generate_call.neutral_call(model, random_prompts(lengths), steps=2)
    batch, texts = ModelRunner.of(model, kernels).open(call, FlatBatch if flat else None), call.prompts()
    assert type(batch) is (FlatBatch if flat else PaddedBatch)
    read_prompts(batch)
    for own_trees in rounds:
        paths = {}
        for key, scored in batch.score(dict(enumerate(own_trees[: len(texts)]))).items():
            tree, text = scored.tree, texts[key]
            for leaf in sorted(set(range(len(tree))) - set(tree.parents)):
                path = paths[key] = path_to(tree, leaf)
                texts[key] = text + [tree.tokens[node] for node in path]
                expected = model(torch.tensor([texts[key]])).logits[0, len(text) :]
                torch.testing.assert_close(scored.logits[path], expected, atol=1e-4, rtol=1e-4)
        batch.commit(paths)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("ignored", ["position_ids", "attention_mask"])
def test_a_model_that_ignores_our_mask_or_positions_gets_chains(ignored, dtype):
    class Careless(transformers.LlamaModel):
        def forward(self, *arguments, **options):
            return super().forward(*arguments, **{**options, ignored: None})

    model = tiny_model().to(dtype)
    assert ModelRunner.of(model).open(generate_call.prepare_own_call(model, [[5, 6]])).branches
    model.model.__class__ = Careless
    assert not ModelRunner.of(model).open(generate_call.prepare_own_call(model, [[5, 6]])).branches


def test_a_window_that_the_model_ignores_is_not_applied():
    model = tiny_model(sliding_window=8)
    Oracle("scripted").check(model, lambda: {**random_prompts(), CACHE: transformers.DynamicCache()})


def test_a_later_change_of_dtype_or_weights_is_followed():
    model = tiny_model()
    drafter = load_drafter(model, budget=8)
    for change in (model.double, model.float, lambda: model.lm_head.weight.data.neg_()):
        change()
        output = model.generate(**random_prompts(), max_new_tokens=12, assistant_model=drafter)
        assert torch.equal(output, model.generate(**random_prompts(), max_new_tokens=12))


def test_a_second_process_reuses_the_measurements(tmp_path, monkeypatch):
    tiny_model().save_pretrained(tmp_path)
    load_drafter(type(MODELS["llama"]).from_pretrained(tmp_path))
    for name in (
        "runner.model_runner.measure_pass_cost",
        "runner.model_runner.Probe",
        "kernels.cpu.autotune.fastest_by_rows",
    ):
        monkeypatch.setattr(f"hf_specgen.{name}", None)
    model = type(MODELS["llama"]).from_pretrained(tmp_path)
    drafter = load_drafter(model)
    model.generate(**random_prompts(), max_new_tokens=5, assistant_model=drafter)
    assert drafter.stats.tokens == 5

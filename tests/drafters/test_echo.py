import logging

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_specgen import load_drafter
from hf_specgen.core.draft_budget import DraftBudget
from hf_specgen.core.tree import Tree
from hf_specgen.drafters.echo.early_exit import EarlyExitBatch
from hf_specgen.drafters.echo.policy import InnerLoopPolicy
from hf_specgen.runner import ModelRunner

from ..support.tiny import random_prompts, tiny_model


def with_idle_late_layers(exit_layer=2):
    """Its early logits are its final ones."""
    model = tiny_model()
    for layer in model.model.layers[exit_layer:]:
        layer.self_attn.o_proj.weight.data.zero_()
        layer.mlp.down_proj.weight.data.zero_()
    return model


def speculation(model, drafter, **more):
    options = {"max_new_tokens": 41, "assistant_model": drafter, "return_dict_in_generate": True, **more}
    return model.generate(**random_prompts(), **options).speculation


@settings(max_examples=25)
@given(
    exit_layer=st.integers(1, 4),
    rule=st.sampled_from(["rerank", "path"]),
    shape=st.sampled_from(["tree", "chain"]),
    buffer=st.integers(1, 6),
    width=st.sampled_from([1, 3, 100]),
    budget=st.sampled_from([None, 2, 9]),
    sample=st.booleans(),
)
def test_the_same_tokens_for_every_setting(llama, sample, **options):
    arguments = {**random_prompts(), "max_new_tokens": 16, "do_sample": sample}
    torch.manual_seed(3)
    expected = llama.generate(**arguments)
    torch.manual_seed(3)
    assert torch.equal(llama.generate(**arguments, assistant_model=load_drafter(llama, "echo", **options)), expected)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2", "qwen3_moe", "opt"])
def test_early_and_late_logits_equal_those_of_plain_passes(model_type):
    model, text = tiny_model(model_type), [5, 6, 7, 8, 9, 10]
    with torch.no_grad():
        whole = model(torch.tensor([text]), output_hidden_states=True)
        batch = ModelRunner.of(model, kernels=False).open_empty(EarlyExitBatch, exit_layer=2)
        batch.append({batch.add(text[:4], 10): []})
        seen = []
        batch.explore({0: Tree.chain([8, 40, 41])})
        nodes, _ = batch.explore({0: Tree.chain([8, 9])}, lambda states: seen.append(states) or states)[0]
        assert nodes == [1]
        torch.testing.assert_close(seen[0][0], whole.hidden_states[2][0, 4:5], atol=1e-4, rtol=1e-4)
        found = batch.score({0: Tree.chain([8, 9, 10])})[0].logits
    torch.testing.assert_close(found, whole.logits[0, 3:], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", ["llama", "phi", "gemma2"])  # with a bias, and with capped logits
def test_early_predictions_are_the_best_of_the_first_ids_and_the_likely_tokens(model_type, monkeypatch):
    monkeypatch.setattr("hf_specgen.drafters.echo.shortlist.FEWEST", 32)
    model, text, likely = tiny_model(model_type), [5, 6, 7, 8, 9], [3, 90, 41, 77, 60, 5000]
    with torch.no_grad():
        whole = model(torch.tensor([text])).logits[0, 3:]
        batch = ModelRunner.of(model).open_empty(EarlyExitBatch, exit_layer=4)
        batch.append({batch.add(text[:4], 10): []})
        _, predictions = batch.explore({0: Tree.chain([8, 9])}, likely=likely)[0]
        torch.testing.assert_close(batch.score({0: Tree.chain([8, 9])})[0].logits, whole, atol=1e-4, rtol=1e-4)
    listed = torch.tensor([*range(32), *likely[1:-1]])
    assert [list(tokens) for tokens, _ in predictions] == listed[whole[:, listed].topk(16).indices].tolist()
    assert {token for tokens, _ in predictions for token in tokens} & set(likely[1:])


@pytest.mark.parametrize("rule", ["rerank", "path"])
def test_no_layer_sees_a_node_twice(rule):
    def noting_sizes_in(own):
        return lambda _module, _args, states: own.append(states.shape[1])

    model, sizes = with_idle_late_layers(), [[], [], [], []]
    drafter = load_drafter(model, "echo", exit_layer=2, rule=rule, budget=6, width=1, shape="chain")
    speculation(model, drafter)  # from here on every draft is right, so none is dropped
    drafter.stats.layer_passes = 0
    for layer, own in zip(model.model.layers, sizes, strict=True):
        layer.mlp.register_forward_hook(noting_sizes_in(own))
    stats = speculation(model, drafter)
    assert sum(map(len, sizes)) == stats.layer_passes == drafter.stats.layer_passes
    assert stats.accepted == stats.drafted
    assert list(map(sum, sizes)) == [12 + 40] * 4


def test_the_papers_rule_fills_its_buffer_when_the_early_layers_are_right():
    model = with_idle_late_layers()
    drafter = load_drafter(model, "echo", exit_layer=2, rule="path", budget=16, buffer=5)
    stats = speculation(model, drafter)
    assert stats.accepted == stats.drafted
    assert stats.passes <= 1 + 40 / 5
    assert drafter.agreement.agreed == drafter.agreement.compared >= 39  # a last token needs no draft


def test_reranking_gains_from_good_early_layers_and_survives_bad_ones(llama):
    good = with_idle_late_layers()
    retrieval = speculation(good, load_drafter(good, budget=8))
    echo = speculation(good, load_drafter(good, "echo", exit_layer=2, budget=8))
    assert echo.tokens_per_pass > 1.5 * retrieval.tokens_per_pass
    assert max(len(tree) for one in echo.rounds for tree in one.trees.values()) == 8

    rates = {}
    for rule in ("rerank", "path"):
        drafter = load_drafter(llama, "echo", exit_layer=1, rule=rule, budget=8)
        rates[rule] = [speculation(llama, drafter).tokens_per_pass for _ in range(2)][-1]
    assert rates["rerank"] > 2 * rates["path"]


def test_the_policy_takes_steps_that_pay_and_tries_again_after_stopping():
    probabilities, budget = (
        [1.0, 0.6, 0.3, 0.01],
        DraftBudget([0.0] * 3, 8, tokens_per_second=10.0, tree_costs=[2.0, 2.1, 2.2, 2.6]),
    )
    policy = InnerLoopPolicy(relative_cost=0.3)
    assert policy.best_width(probabilities, budget) == 3
    for _ in range(8):
        policy.learn(explored=1.9, gained=0.0, relative_cost=0.3)
    assert policy.best_width(probabilities, budget) == 0
    for _ in range(2000):
        policy.drift()
    assert policy.best_width(probabilities, budget) > 0


def test_by_default_an_inner_loop_that_gains_nothing_is_skipped(llama):
    drafter = load_drafter(llama, "echo", exit_layer=1)
    drafter.policy = InnerLoopPolicy(relative_cost=0.3, gain=0.0)
    stats = speculation(llama, drafter)
    assert stats.layer_passes == 4 * stats.passes
    assert drafter.agreement.compared == 0
    drafter.reset()
    drafter.policy = InnerLoopPolicy(relative_cost=0.01, gain=100.0)
    speculation(llama, drafter)
    assert drafter.agreement.compared > 0


def test_a_model_whose_layers_cannot_part_says_so(caplog):
    with caplog.at_level(logging.WARNING):
        load_drafter(tiny_model("lfm2"), "echo", budget=4)
    assert "drafts as retrieval does" in caplog.text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"exit_layer": 0}, "from 1 to 4"),
        ({"exit_layer": 5}, "from 1 to 4"),
        ({"rule": "paper"}, "'path' for the paper's"),
        ({"buffer": 0}, "`buffer`"),
        ({"width": 2.0}, "`width`"),
    ],
)
def test_bad_options(llama, options, words):
    with pytest.raises(ValueError, match=words):
        load_drafter(llama, "echo", **options)

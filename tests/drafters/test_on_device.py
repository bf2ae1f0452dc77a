"""Trees that are built inside a graph, against those that the host builds."""

from collections import Counter
from dataclasses import replace

import pytest
import scipy.stats
import torch

from hf_specgen import load_drafter
from hf_specgen.core.draft_budget import DraftBudget
from hf_specgen.core.tree import Tree
from hf_specgen.drafters.base import Settings
from hf_specgen.drafters.device.rates import TreeRates
from hf_specgen.drafters.dflash import DFlashDrafter
from hf_specgen.runner import ModelRunner
from hf_specgen.verifiers import rejection

from ..support.networks import network_drafter, random_dflash
from ..support.oracle import blurred
from ..support.tiny import random_prompts, tiny_model
from ..verifiers.sampling import pair

BATCH = random_prompts([40, 5, 9])


def rounds(model, drafter, **options):
    options = {**BATCH, "max_new_tokens": 10, "return_dict_in_generate": True, **options}
    output = model.generate(**options, assistant_model=drafter)
    assert torch.equal(output.sequences, model.generate(**options).sequences)
    assert not ModelRunner.of(model).refusals.reasons
    return output.speculation.rounds


def paths(tree):
    return dict(zip(tree.texts_after(()), tree.chances, strict=True))


def assert_same_trees(model, make):
    on_device, on_host = rounds(model, make(graphs=True)), rounds(model, make(graphs=False))
    for found, expected in zip(on_device, on_host, strict=True):
        for row, tree in expected.trees.items():
            assert paths(found.trees[row]) == pytest.approx(paths(tree), rel=1e-3)
    return [tree for one in on_device for tree in one.trees.values()]


def sharpened(drafter):
    """A random network is so unsure that its trees would have one level."""
    drafter.modules.network.norm.weight.data *= 4
    return drafter


@pytest.mark.parametrize("shape", ["tree", "chain"])
@pytest.mark.parametrize("method", ["dflash", "dels", "dflash2", "dspark", "eagle3"])
@pytest.mark.slow
def test_a_network_builds_the_hosts_trees(stand_in, llama, method, shape):
    def make(graphs):
        return sharpened(network_drafter(method, llama, list(range(4, 90)), budget=9, shape=shape, graphs=graphs))

    assert max(max(tree.depths) for tree in assert_same_trees(llama, make)) >= 3
    assert any("sort" in name for graph in stand_in.operators for name in graph)


@pytest.mark.parametrize(
    "changes",
    [
        {"windows": [3, None]},
        {"causal_full": True, "own_mask": True},
        {"windows": [3, 20], "windows_from_anchor": True, "causal_windows": True},
        {"shifted": True, "block_size": 36, "windows": [None, 33]},
    ],
)
def test_every_kind_of_block(stand_in, llama, changes):
    def make(graphs):
        return sharpened(DFlashDrafter(llama, Settings(40, graphs=graphs), random_dflash(**changes)))

    assert max(map(len, assert_same_trees(llama, make))) == 40


def test_eagle3_with_a_window(stand_in, llama):
    def make(graphs):
        drafter = sharpened(network_drafter("eagle3", llama, budget=9, graphs=graphs))
        drafter.modules.network.config = replace(drafter.modules.network.config, window=6)
        return drafter

    assert max(map(len, assert_same_trees(llama, make))) == 9


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2"])
def test_a_draft_model_gives_its_own_probabilities_on_every_branch(stand_in, kind):
    model = tiny_model(kind, **({} if kind == "gpt2" else {"num_hidden_layers": 2}))
    draft, texts = blurred(model), [ids[ids > 0].tolist() for ids in BATCH["input_ids"]]
    found = rounds(model, load_drafter(model, draft, budget=8))
    assert sum(len(path) - 1 for one in found for path in one.paths.values()) > 8
    for one in found:
        for row, tree in one.trees.items():
            for node in range(1, len(tree)):
                text = [*texts[row], *tree.path_to(tree.parents[node])]
                probability = draft(torch.tensor([text])).logits[0, -1].softmax(-1)[tree.tokens[node]].item()
                assert tree.chances[node] == pytest.approx(tree.chances[tree.parents[node]] * probability, rel=1e-3)
            texts[row] += one.tokens[row]


@pytest.mark.parametrize(
    "options", [{"repetition_penalty": 1.3}, {"output_scores": True, "eos_token_id": list(range(60, 80))}]
)
def test_the_host_can_walk_a_tree_from_the_device(stand_in, options):
    model = tiny_model(num_hidden_layers=2)
    drafter = load_drafter(model, blurred(model), budget=6)
    rounds(model, drafter, **options)
    assert drafter.stats.accepted >= 3


def test_a_broken_network_gives_the_right_text(stand_in, llama):
    drafter = network_drafter("eagle3", llama, budget=6)
    drafter.modules.network.norm.weight.data.fill_(torch.nan)
    rounds(llama, drafter)
    rounds(llama, network_drafter("dflash", llama, [5] * 20, budget=6))  # its tokens are all the same


@pytest.mark.slow
@pytest.mark.usefixtures("steady_machine")
def test_a_measured_budget_gives_large_trees_only_to_a_drafter_that_is_right(stand_in):
    model, sizes = tiny_model(num_hidden_layers=1), []
    for draft in (blurred(model, 0.0), tiny_model(seed=1, num_hidden_layers=1)):
        draft.model.norm.weight.data *= 10  # it is sure of itself either way
        drafter = load_drafter(model, draft)
        options = {**random_prompts(), "max_new_tokens": 60, "return_dict_in_generate": True}
        stats = model.generate(**options, assistant_model=drafter).speculation
        sizes.append((stats.tokens_per_pass, sum(len(one.trees[0]) for one in stats.rounds[-6:-2]) / 4))
    assert sizes[0][0] > 3
    assert sizes[1][1] < 3 < sizes[0][1]


def test_depth_is_chosen_by_the_time_of_a_step(stand_in):
    model = tiny_model(num_hidden_layers=1)
    drafter = load_drafter(model, blurred(model), budget=8)
    proposer = drafter.proposer(drafter.open_batch(drafter.runner_for(model), None))
    budget, depths = DraftBudget([0.0] * 7, 20, tokens_per_second=100), []
    for seconds in (1e-5, 1e-3, 1e-2):
        rates = proposer._rates = TreeRates()
        for _ in range(30):
            rates.learn_seconds(seconds)
            rates.learn_path(Tree.chain([1] * 9), [0, 1, 2, 3])
        depths.append(proposer._depth(budget, rows=1, branches=True))
    assert depths == [15, 6, 1]  # a step at depth d gains about 0.75 ** d tokens


def fit_of_samples(rule, top_k):
    """How well texts of three tokens fit the target's distribution, as a p-value, and the share of accepted drafts."""
    (target, draft), prompt, rows, calls = pair(), [1, 2], 128, 6
    torch.manual_seed(0)
    drafter, ids, counts = load_drafter(target, draft, budget=6), torch.tensor([prompt] * rows), Counter()
    options = {"do_sample": True, "top_k": top_k, "max_new_tokens": 4, "verifier": rule, "attention_mask": ids * 0 + 1}
    for _ in range(calls):
        counts.update(map(tuple, target.generate(ids, **options, assistant_model=drafter)[:, 3:].tolist()))
    texts = torch.cartesian_prod(*[torch.arange(3)] * 4)
    logits = target(torch.cat([ids[: len(texts)], texts], dim=1)).logits[:, 1:-1].detach().double()
    probs = logits.masked_fill(logits < logits.topk(top_k).values[..., -1:], -torch.inf).softmax(dim=-1)
    due = probs.gather(2, texts[..., None]).prod(dim=1).view(3, -1).sum(dim=0) * rows * calls
    seen = torch.tensor([counts[tuple(text)] for text in texts[:27, 1:].tolist()])
    assert not seen[due == 0].any()
    return scipy.stats.chisquare(seen[due > 0], due[due > 0]).pvalue, drafter.stats.accepted / drafter.stats.tokens


@pytest.mark.parametrize(
    ("rule", "top_k"),
    [
        ("multi-draft", 3),
        *(pytest.param(*one, marks=pytest.mark.slow) for one in [("multi-draft", 2), ("multi-draft-greedy", 3)]),
    ],
)
@pytest.mark.slow
def test_sampled_trees_give_the_targets_distribution(stand_in, rule, top_k):
    p_value, accepted = fit_of_samples(rule, top_k)
    assert p_value > 0.001
    assert accepted > 0.2


@pytest.mark.slow
def test_a_rule_that_ignores_the_rejected_drafts_fails_that_test(stand_in, monkeypatch):
    rule = rejection.reject_on_device
    monkeypatch.setattr(rejection, "reject_on_device", lambda probs, *others: (rule(probs, *others)[0], probs))
    assert fit_of_samples("multi-draft-greedy", 3)[0] < 0.001


@pytest.mark.parametrize("method", ["dflash", "eagle3", "model"])
@pytest.mark.slow
def test_sampled_drafts_come_from_the_drafters_distribution(stand_in, llama, method):
    """With one token allowed, a sampled chain is the likeliest one."""

    def chains(verifier):
        settings = {"budget": 4, "shape": "chain"}
        if method == "model":
            drafter = load_drafter(llama, blurred(llama), **settings)
        else:
            drafter = network_drafter(method, llama, list(range(4, 90)), **settings)
        options = {"max_new_tokens": 8, "do_sample": True, "top_k": 1, "return_dict_in_generate": True}
        output = llama.generate(**BATCH, **options, assistant_model=drafter, verifier=verifier)
        return [tree.tokens for one in output.speculation.rounds for tree in one.trees.values()]

    assert chains("multi-draft") == chains("match")
    assert any("exp" in name for graph in stand_in.operators for name in graph)

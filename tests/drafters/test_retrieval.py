import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_specgen import load_drafter
from hf_specgen.core.draft_budget import DraftBudget
from hf_specgen.core.protocols import DraftRequest, VerifyResult
from hf_specgen.core.top_k import top_k_of
from hf_specgen.core.tree import Tree
from hf_specgen.drafters.best_first import grow_tree
from hf_specgen.drafters.retrieval.memory import RetrievalMemory
from hf_specgen.drafters.retrieval.overlapped import OverlappedState
from hf_specgen.drafters.retrieval.state import RetrievalState
from hf_specgen.drafters.retrieval.weights import MixtureWeights

from ..support.tiny import random_prompts, tiny_model


def peaked(*tokens):
    return top_k_of(20 * torch.nn.functional.one_hot(torch.tensor(tokens), 96).float(), 8)


def draft(state, nodes, **options):
    return grow_tree(state.tokens[-1], state.candidates, DraftBudget.fixed(nodes, **options)).tokens


def passes(model, drafter):
    options = {"max_new_tokens": 40, "assistant_model": drafter, "return_dict_in_generate": True}
    return model.generate(**random_prompts(), **options).speculation.passes


def test_the_longest_suffix_of_the_prompt_is_continued(llama):
    state = load_drafter(llama, budget=8).begin(DraftRequest([1, 2, 3, 4, 5, 6, 9, 3, 7, 1, 2, 3]))
    assert draft(state, 4, branches=False) == [3, 4, 5, 6]


def test_predictions_after_rejected_nodes_are_recycled_in_later_requests(llama):
    drafter = load_drafter(llama, budget=8)
    drafter.begin(DraftRequest([1])).observe(VerifyResult(Tree.chain([1, 50, 51]), [0], [2], peaked(2, 60, 61)))
    assert draft(drafter.begin(DraftRequest([7, 51])), 2) == [51, 61]


def test_what_followed_a_rejected_token_is_tried_after_its_replacement(llama):
    state = load_drafter(llama, budget=8).begin(DraftRequest([1]))
    state.observe(VerifyResult(Tree.chain([1, 50]), [0], [2], peaked(2, 60)))
    assert 60 in draft(state, 3)


def test_the_weights_learn_how_often_each_source_is_right():
    weights, dice = MixtureWeights(), random.Random(0)
    sources = {"good": ((1,), (1.0,)), "poor": ((2,), (1.0,))}
    for token in dice.choices([1, 2, 3], [0.7, 0.1, 0.2], k=2000):
        weights.learn("here", sources, 0.5, token)
    assert [weight for weight, _ in weights.weigh("here", sources, 0.5)] == pytest.approx([0.7, 0.1], abs=0.06)
    assert [weight for weight, _ in weights.weigh("elsewhere", sources, 0.5)] == [0.25, 0.25]


def test_tables_are_kept_between_calls_until_reset(llama):
    drafter = load_drafter(llama, budget=8)
    first = passes(llama, drafter)
    assert passes(llama, drafter) < first / 2
    drafter.reset()
    assert drafter.stats.tokens == 0
    assert passes(llama, drafter) == first


def test_nothing_is_kept_with_remember_off(llama):
    drafter = load_drafter(llama, budget=8, remember=False)
    assert passes(llama, drafter) == passes(llama, drafter)
    assert len(drafter.memory.continuations) == 0


def test_the_tables_never_pass_their_capacity(llama):
    drafter = load_drafter(llama, budget=8, capacity=100)
    for _ in range(3):
        passes(llama, drafter)
        assert 50 <= len(drafter.memory.predictions) <= 100
        assert 50 <= len(drafter.memory.continuations) <= 100


@given(size=st.sampled_from([5, 96, 12288, 50257]), seed=st.integers(0, 99))
def test_top_predictions_agree_with_topk(size, seed):
    logits = 3 * torch.randn(3, size, generator=torch.Generator().manual_seed(seed))
    logits[0, -1] = 20
    for row, (tokens, probabilities) in zip(logits, top_k_of(logits, 8), strict=True):
        best = row.topk(min(24, size))
        assert list(tokens) == best.indices[:8].tolist()
        assert probabilities == pytest.approx(best.values.softmax(-1)[:8].tolist())


def test_when_only_sure_drafts_are_scored_it_looks_only_for_long_matches(llama):
    drafter = load_drafter(llama, budget=8)
    proposer, strict = drafter.proposer(None), {0: DraftBudget([0.62] * 4, 4)}
    proposer.add(0, DraftRequest([*range(10, 30), 5, 9]))
    trees = []
    for token in range(10, 24):
        trees.append(proposer.propose(strict)[0])
        proposer.observe(0, VerifyResult(trees[-1].first(1), [0], [token], peaked(token)))
        if token == 12:
            assert len(drafter.memory.predictions) == 0
    assert [len(tree) for tree in trees[:3]] == [1, 1, 1]
    assert trees[-1].tokens[:2] == [22, 23]


def test_beside_graphs_it_learns_during_the_next_replay_and_loses_nothing(stand_in, monkeypatch):
    model, options = tiny_model(num_hidden_layers=2), {**random_prompts(), "max_new_tokens": 30}
    drafter, events, fill = load_drafter(model, budget=16), [], OverlappedState._fill_tables
    model.generate(**options, assistant_model=load_drafter(model, budget=16))  # records the graphs

    def watched(state, result, *others):
        events.append((result, stand_in.counts["replays"] - stand_in.counts["waits"]))
        fill(state, result, *others)

    monkeypatch.setattr(OverlappedState, "_fill_tables", watched)
    stand_in.counts.clear()
    text = model.generate(**options, assistant_model=drafter)[0].tolist()
    assert [in_flight for _, in_flight in events] == [1] * (drafter.stats.passes - 1) + [0]

    plain = RetrievalState(DraftRequest(text[:12]), RetrievalMemory(100_000))
    for result, _ in events:
        plain.observe(result)
    for table in RetrievalMemory.tables:
        assert getattr(drafter.memory, table).entries() == getattr(plain._memory, table).entries()
    again = model.generate(**options, assistant_model=drafter, return_dict_in_generate=True)
    assert again.speculation.tokens_per_pass > 4


@pytest.mark.parametrize("branches", [True, False])
@pytest.mark.parametrize("least", [0.0, 0.05])
def test_its_quick_search_finds_the_best_tree(llama, branches, least):
    drafter = load_drafter(llama, budget=16)
    text = llama.generate(**random_prompts(), max_new_tokens=40, assistant_model=drafter)[0].tolist()
    state = OverlappedState(DraftRequest(text[:20]), drafter.memory)
    budget = DraftBudget([least] * 16, 6, branches, frozenset(text[23:24]))
    found = state.tree(budget)
    expected = grow_tree(
        text[19], lambda path: state._quickly_after((*state.tail, *path)) if path else state.candidates(()), budget
    )
    assert (found.tokens, found.parents, found.depths) == (expected.tokens, expected.parents, expected.depths)
    assert found.follow(text[20:])[1:]

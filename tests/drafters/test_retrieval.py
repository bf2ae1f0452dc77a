import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_specgen import load_drafter
from hf_specgen.core.top_k import top_k_of
from hf_specgen.core.tree import DraftBudget, Tree
from hf_specgen.drafters.base import DraftRequest, VerifyResult
from hf_specgen.drafters.retrieval.weights import MixtureWeights

from ..support.tiny import random_prompts


def peaked(*tokens):
    return 20 * torch.nn.functional.one_hot(torch.tensor(tokens), 96).float()


def passes(model, drafter):
    options = {"max_new_tokens": 40, "assistant_model": drafter, "return_dict_in_generate": True}
    return model.generate(**random_prompts(), **options).speculation.passes


def test_the_longest_suffix_of_the_prompt_is_continued(llama):
    state = load_drafter(llama, budget=8).begin(DraftRequest([1, 2, 3, 4, 5, 6, 9, 3, 7, 1, 2, 3]))
    assert state.propose(DraftBudget.pinned(4, branches=False)).tokens == [3, 4, 5, 6]


def test_predictions_after_rejected_nodes_are_recycled_in_later_requests(llama):
    drafter = load_drafter(llama, budget=8)
    drafter.begin(DraftRequest([1])).observe(VerifyResult(Tree.chain([1, 50, 51]), [0], [2], peaked(2, 60, 61)))
    assert drafter.begin(DraftRequest([7, 51])).propose(DraftBudget.pinned(2)).tokens == [51, 61]


def test_what_followed_a_rejected_token_is_tried_after_its_replacement(llama):
    state = load_drafter(llama, budget=8).begin(DraftRequest([1]))
    state.observe(VerifyResult(Tree.chain([1, 50]), [0], [2], peaked(2, 60)))
    assert 60 in state.propose(DraftBudget.pinned(3)).tokens


def test_trust_learns_the_rate_of_each_kind_of_evidence():
    trust, dice = MixtureWeights(), random.Random(0)
    evidence = {"good": ((1,), (1.0,)), "poor": ((2,), (1.0,))}
    for token in dice.choices([1, 2, 3], [0.7, 0.1, 0.2], k=2000):
        trust.learn("here", evidence, 0.5, token)
    assert [weight for weight, _ in trust.weigh("here", evidence, 0.5)] == pytest.approx([0.7, 0.1], abs=0.06)
    assert [weight for weight, _ in trust.weigh("elsewhere", evidence, 0.5)] == [0.25, 0.25]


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

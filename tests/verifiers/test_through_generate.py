"""The lossless rules for drawn drafts, in whole calls."""

import copy
from collections import Counter

import pytest
import scipy.stats
import torch
import transformers

from hf_specgen import EnsembleVerifier, load_drafter
from hf_specgen.core import draft_sampling
from hf_specgen.verifiers.base import logits_at
from hf_specgen.verifiers.rejection import RejectionVerifier

from ..support.networks import network_drafter
from ..support.oracle import assert_same_cache, blurred, left_padding
from ..support.releases import CACHE, speculating
from ..support.tiny import random_prompts, shared_model
from .mistakes import MISTAKES
from .sampling import all_texts, chances, distance, next_probs, pair, written

RULES = ["block", "traversal", "multi-draft", "multi-draft-greedy"]


def exact_drafter(budget):
    return load_drafter(*pair(), budget=budget, kernels=False, remember=False)


def bias(verifier, length, budget, top_k=3):
    """Over every way in which the call can go."""

    def probs_after(text):
        probs = next_probs(pair()[0], text)
        probs = probs * (probs >= probs.topk(top_k).values[-1])
        return probs / probs.sum()

    drafter = exact_drafter(budget)
    found = all_texts(length, assistant_model=drafter, verifier=verifier, top_k=top_k)
    assert drafter.stats.drafted > 0
    return distance(found, chances(length, probs_after))


@pytest.mark.parametrize(
    ("rule", "length", "budget", "top_k"),
    [
        ("block", 3, 3, 3),
        ("traversal", 3, 4, 2),
        ("traversal", 2, 3, 3),
        ("multi-draft", 3, 4, 2),
        ("multi-draft", 2, 3, 3),
        ("multi-draft-greedy", 3, 4, 3),
    ],
)
def test_the_joint_distribution_is_the_targets(rule, length, budget, top_k):
    assert bias(rule, length, budget, top_k) < 1e-5


class Mistaken(RejectionVerifier):
    def choose(self, scored, nodes, sampler):
        tree, (node,) = scored[0].tree, nodes
        target = sampler.process(logits_at(scored, nodes))[0].softmax(dim=-1)
        return [
            MISTAKES[self.name][0](target, tree.distributions[node].probs)
            if node in tree.distributions
            else draft_sampling.categorical(target)
        ]


@pytest.mark.parametrize("name", MISTAKES)
@pytest.mark.slow
def test_known_mistakes_fail_that_test(name):
    assert bias(Mistaken(name, "top"), 2, 2) > 1e-3


def test_real_random_numbers_in_a_batch():
    torch.manual_seed(0)
    counts = Counter(written(3, rows=500, assistant_model=exact_drafter(5), verifier="traversal", temperature=3.0))
    expected = chances(3, lambda text: (next_probs(pair()[0], text).log() / 3).softmax(dim=-1))
    seen, due = zip(*((counts[text], 500 * chance) for text, chance in expected.items()), strict=True)
    assert scipy.stats.chisquare(seen, due).pvalue > 0.001


def speculate(model, drafter, verifier, lengths=(12,), **arguments):
    torch.manual_seed(0)
    options = {"max_new_tokens": 21, "do_sample": True, "return_dict_in_generate": True, **arguments}
    return model.generate(**random_prompts(lengths), **options, assistant_model=drafter, verifier=verifier)


@pytest.mark.parametrize("model_type", speculating("llama", "mamba2"))
@pytest.mark.parametrize("rule", ["block", "multi-draft"])
def test_a_perfect_draft_model_has_every_drawn_token_accepted(model_type, rule):
    model = shared_model(model_type)
    drafter = load_drafter(model, copy.deepcopy(model), budget=5, shape="chain")
    stats = speculate(model, drafter, rule, (12, 12, 12), temperature=1.5, top_p=0.8).speculation
    assert (stats.passes, stats.accepted, stats.drafted) == (5, 48, 48)


@pytest.mark.parametrize("method", ["dflash", "dels", "eagle3"])
def test_networks_draw_from_what_they_predict(llama, method):
    tokens = list(range(4, 90))
    drafter = network_drafter(method, llama, tokens, budget=4, shape="chain")
    likeliest, drawn = (speculate(llama, drafter, rule, top_k=1).speculation for rule in ("match", "block"))
    assert [one.trees[0].tokens for one in drawn.rounds] == [one.trees[0].tokens for one in likeliest.rounds]
    hot = speculate(llama, network_drafter(method, llama, tokens, budget=9), "traversal", (12, 5), temperature=9.0)
    assert hot.speculation.accepted > 10
    assert {token for one in hot.speculation.rounds for tree in one.trees.values() for token in tree.tokens[1:]} <= {
        *tokens
    }


@pytest.mark.parametrize("rule", [*RULES, EnsembleVerifier(0.5)])
@pytest.mark.parametrize("lengths", [(12,), (12, 5)])
def test_scores_and_cache_belong_to_the_text(llama, rule, lengths):
    drafter = load_drafter(llama, blurred(llama), budget=7)
    options = {"repetition_penalty": 1.3, "output_scores": True, "output_hidden_states": True, "eos_token_id": 7}
    output = speculate(llama, drafter, rule, lengths, **options)
    assert output.speculation.accepted > 0
    assert not any(tree.distributions for one in output.speculation.rounds for tree in one.trees.values())

    def force(ids, scores):
        seen.append(scores)
        return torch.nn.functional.one_hot(output.sequences[:, ids.shape[1]], 96).log()

    seen = []
    forced = {"max_new_tokens": len(output.scores), "logits_processor": [force], "return_dict_in_generate": True}
    plain = llama.generate(**random_prompts(lengths), **options, **forced)
    assert torch.equal(plain.sequences, output.sequences)
    warped = [transformers.TopKLogitsWarper(50)(None, scores) for scores in seen]
    torch.testing.assert_close(list(output.scores), warped, atol=1e-3, rtol=1e-3)
    assert_same_cache(output[CACHE], plain[CACHE], left_padding(random_prompts(lengths)["attention_mask"]))


@pytest.mark.parametrize("rule", ["traversal", EnsembleVerifier(0.5)])
def test_a_processor_with_state_is_called_once_for_each_token(llama, rule):
    seen = []
    processors = [lambda ids, scores: seen.append(ids[0].tolist()) or scores]
    output = speculate(llama, load_drafter(llama, blurred(llama), budget=7), rule, logits_processor=processors)
    assert seen == [output.sequences[0, :length].tolist() for length in range(12, 33)]
    assert output.speculation.accepted > 5


def test_a_measured_budget_and_a_broken_drafter(llama):
    draft = copy.deepcopy(llama)
    drafter = load_drafter(llama, draft)
    draft.lm_head.weight.data.fill_(torch.nan)
    plain = llama.generate(**random_prompts(), max_new_tokens=21)
    assert torch.equal(speculate(llama, drafter, "traversal", top_k=1).sequences, plain)


@pytest.mark.parametrize("rule", RULES)
def test_looked_up_drafts_are_refused_unless_decoding_is_greedy(llama, rule):
    for drafter in (load_drafter(llama, budget=4), network_drafter("dflash", llama, retrieval=True, budget=4)):
        with pytest.raises(ValueError, match="looked up, not drawn"):
            speculate(llama, drafter, rule)
        plain = llama.generate(**random_prompts(), max_new_tokens=21)
        assert torch.equal(speculate(llama, drafter, rule, do_sample=False).sequences, plain)

"""The lossless rules, by enumerating every draft and every coin."""

import itertools
import math
from collections import defaultdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_specgen import optimal_acceptance
from hf_specgen.core import draft_sampling
from hf_specgen.verifiers.rejection import reject_in_turn, traverse

from .branches import drawn_tree, outcomes
from .mistakes import MISTAKES

Q, A, B, C = torch.tensor([[0.5, 0.3, 0.2], [0.05, 0.15, 0.8], [0.1, 0.6, 0.3], [0.4, 0.1, 0.5]], dtype=torch.float64)


def stepwise(choose):
    def rule(tree, target_at):
        node = 0
        while True:
            token = choose(tree, node, target_at(tree.path_to(node)))
            if (child := tree.child(node, token)) is None:
                return (*tree.path_to(node), token)
            node = child

    return rule


def traversal(tree, target_at):
    path, last = traverse(tree, lambda node: target_at(tree.path_to(node)))
    return (*tree.path_to(path[-1]), last)


def block_as_published(tree, target_at):
    drafts, weights, kept, last = tuple(tree.tokens[1:]), [1.0], 0, None
    for place in range(len(drafts) + 1):
        left, chance = target_at(drafts[:place]), weights[-1]
        if place < len(drafts):
            target, draft = left, tree.distributions[place].probs
            left = (weights[-1] * target - draft).clamp(min=0)
            chance = 1.0 if weights[-1] == 1 else (left.sum() / (left.sum() + 1 - weights[-1])).item()
            weights.append(min(1.0, weights[-1] * (target[drafts[place]] / draft[drafts[place]]).item()))
        if draft_sampling.bernoulli(chance):
            kept, last = place, left
    return (*drafts[:kept], draft_sampling.categorical(last))


rejection, match = stepwise(reject_in_turn), stepwise(lambda tree, node, probs: draft_sampling.categorical(probs))


def rounds(rule, target_at, draft_at, widths, scheme="without-replacement"):
    return outcomes(lambda: rule(drawn_tree(draft_at, widths, scheme), target_at))


def accepted(found):
    return sum(chance * (len(tokens) - 1) for tokens, chance in found.items())


def error(found, target_at, length):
    """Against plain sampling, when the target writes on to this length after every round."""

    def chance(text, start):
        return math.prod(target_at(text[:place])[text[place]].item() for place in range(start, length))

    texts = itertools.product(range(3), repeat=length)
    return max(
        abs(sum(found.get(text[:end], 0) * chance(text, end) for end in range(1, length + 1)) - chance(text, 0))
        for text in texts
    )


def changing(seed, holes=False):
    """A distribution for every path."""
    dice = torch.Generator().manual_seed(seed)

    def new():
        probs = torch.rand(3, generator=dice, dtype=torch.float64) ** 2
        probs = probs * (probs >= min(0.2 * holes, probs.max()))
        return probs / probs.sum()

    return defaultdict(new).__getitem__


@pytest.mark.parametrize(
    ("rule", "drafts", "scheme", "rates"),
    [
        (rejection, 1, "without-replacement", (2 / 5, 3 / 5, 7 / 10)),
        (match, 1, "without-replacement", (0.23, 0.29, 0.33)),
        (rejection, 2, "without-replacement", (109 / 175, 47 / 50, 279 / 350)),
        (match, 2, "without-replacement", (1489 / 2800, 1777 / 2800, 1809 / 2800)),
        (rejection, 2, "greedy", (3 / 5, 1, 9 / 10)),
        (rejection, 2, "top", (1 / 5, 7 / 10, 1 / 2)),
        (match, 2, "top", (1 / 5, 7 / 10, 1 / 2)),
    ],
)
def test_rates_at_one_position(rule, drafts, scheme, rates):
    for target, rate in zip((A, B, C), rates, strict=True):
        found = rounds(rule, lambda _, target=target: target, lambda _: Q, [drafts], scheme)
        assert accepted(found) == pytest.approx(rate)
        assert error(found, lambda _, target=target: target, 2) < 1e-12


@pytest.mark.parametrize(
    ("widths", "lengths"),
    [
        ([1, 1], (0.2829, 14 / 25, 31 / 50)),
        ([1, 1, 1], (0.295067, 78 / 125, 189 / 250)),
        ([2, 1], (0.654096, 109 / 125, 233 / 250)),
        ([2, 2], (0.814582, 30956 / 30625, 33266 / 30625)),
    ],
)
def test_expected_lengths(widths, lengths):
    found = [accepted(rounds(rule, lambda _: A, lambda _: Q, widths)) for rule in (match, rejection, traversal)]
    assert found == pytest.approx(lengths, abs=1e-6)


@pytest.mark.parametrize("holes", [False, True])
@pytest.mark.parametrize(
    ("rule", "widths", "scheme"),
    [
        (rejection, [2, 1], "without-replacement"),
        (rejection, [2, 2], "greedy"),
        (traversal, [1, 1, 1], "without-replacement"),
        (traversal, [2, 1], "without-replacement"),
        (traversal, [1, 3], "without-replacement"),
    ],
)
def test_the_joint_distribution_is_the_targets(rule, widths, scheme, holes):
    for seed in range(2):
        target_at, draft_at = changing(seed, holes), changing(seed + 10, holes)
        assert error(rounds(rule, target_at, draft_at, widths, scheme), target_at, len(widths) + 1) < 1e-12


def test_on_a_chain_traversal_is_block_verification_and_beats_the_standard_rule():
    target_at, draft_at = changing(3), changing(4)
    ours, published, standard = (
        rounds(rule, target_at, draft_at, [1, 1, 1]) for rule in (traversal, block_as_published, rejection)
    )
    assert dict(ours) == pytest.approx(dict(published))
    assert accepted(ours) > accepted(standard)


@pytest.mark.parametrize("rule", [rejection, traversal])
def test_equal_and_disjoint_distributions(rule):
    assert accepted(rounds(rule, lambda _: Q, lambda _: Q, [1, 1])) == pytest.approx(2)
    target, draft = torch.tensor([[0, 0.5, 0.5], [1, 0, 0]], dtype=torch.float64)
    assert dict(rounds(rule, lambda _: target, lambda _: draft, [1, 1])) == {(1,): 0.5, (2,): 0.5}


@pytest.mark.parametrize("name", MISTAKES)
def test_known_mistakes_are_caught(name):
    mistake, output = MISTAKES[name]
    found = outcomes(lambda: (mistake(B, Q),))
    assert [found[token,] for token in range(3)] == pytest.approx(output)
    assert error(found, lambda _: B, 2) > 0.01


@pytest.mark.parametrize(
    ("drafts", "scheme", "rates"),
    [
        (1, "without-replacement", (2 / 5, 3 / 5, 7 / 10)),
        (2, "independent", (14 / 25, 17 / 20, 43 / 50)),
        (2, "without-replacement", (24 / 35, 1, 69 / 70)),
        (2, "greedy", (3 / 5, 1, 9 / 10)),
        (5, "without-replacement", (1, 1, 1)),
    ],
)
def test_the_bound(drafts, scheme, rates):
    assert [optimal_acceptance(target, Q, drafts, scheme) for target in (A, B, C)] == pytest.approx(rates)


@pytest.mark.parametrize("tail", [1e-6, 1e-14, 1e-30])
def test_the_bound_for_a_peaked_draft(tail):
    assert optimal_acceptance([0.2, 0.1, 0.7], [1, tail, tail], 2) == pytest.approx(0.8, abs=1e-5)


@given(st.lists(st.tuples(st.floats(-14, 0), st.floats(-14, 0)), min_size=5, max_size=5), st.integers(1, 4))
def test_the_bound_is_the_least_cut_among_all_sets(logits, drafts):
    target, draft = torch.tensor(logits, dtype=torch.float64).softmax(dim=0).T.tolist()

    def chance(order):
        return math.prod(
            draft[token] / sum(draft[other] for other in range(5) if other not in order[:place])
            for place, token in enumerate(order)
        )

    sets = [one for size in range(6) for one in itertools.combinations(range(5), size)]
    cuts = (sum(target[token] for token in one) - sum(map(chance, itertools.permutations(one, drafts))) for one in sets)
    assert optimal_acceptance(target, draft, drafts) == pytest.approx(1 + min(cuts), abs=1e-6)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((A, Q, 0), "at least 1"),
        ((A, Q, 2, "top"), "one of"),
        ((A.log(), Q, 2), "softmax"),
        ((A, [0.5, 0.5], 2), "one vocabulary"),
    ],
)
def test_the_bound_refuses_bad_input(arguments, words):
    with pytest.raises(ValueError, match=words):
        optimal_acceptance(*arguments)

from hypothesis import given
from hypothesis import strategies as st

from hf_specgen.core.cost import PassCost
from hf_specgen.diffusion.canvas import Canvas
from hf_specgen.diffusion.depth import DEEPEST, DepthChooser
from hf_specgen.diffusion.graph import accept_exactly, accept_hierarchically, draft_graph
from hf_specgen.diffusion.policies import Guess, Policy

ROOT = Canvas((0,) * 12, 0, frozenset({99}), 8)
GUESSES = [Guess(position, 10 + position, 0.8 - position / 100) for position in range(8)]
A, B, C, D = GUESSES[:4]


def positions(node):
    return sorted(position for position, _ in node.drafts)


def accepted(rule, steps):
    nodes = draft_graph(ROOT, GUESSES, 3, False)
    return positions(nodes[rule(nodes, [steps.get(tuple(positions(node)), [GUESSES[7]]) for node in nodes])])


def test_the_graph_has_two_nodes_for_each_depth_but_the_last():
    assert list(map(positions, draft_graph(ROOT, GUESSES, 3, False))) == [[], [0], [1], [0, 1], [0, 2], [0, 1, 2]]


@given(st.permutations(GUESSES), st.integers(0, 8), st.integers(0, 12))
def test_each_draft_extends_a_parent(ranked, count, depth):
    nodes = draft_graph(ROOT, ranked[:count], depth, False)
    assert len({node.canvas for node in nodes}) == len(nodes)
    for index, node in enumerate(nodes[1:], 1):
        assert any(one.drafts < node.drafts and len(node.drafts - one.drafts) == 1 for one in nodes[:index])
        assert {pair for pair in enumerate(node.canvas.tokens) if pair[1]} == node.drafts


def test_nodes_that_need_no_pass_are_left_out():
    assert [len(draft_graph(ROOT, GUESSES, 8, within)[-1].drafts) for within in (False, True)] == [8, 7]
    assert list(map(positions, draft_graph(ROOT, [A, Guess(1, 99, 0.5)], 2, False))) == [[], [0], [1]]


def test_any_accepted_parent_is_enough():
    assert accepted(accept_hierarchically, {(): [B], (1,): [A], (0, 1): [C]}) == [0, 1, 2]
    assert accepted(accept_hierarchically, {(): [A], (0,): [C], (0, 2): [B]}) == [0, 1, 2]


def test_a_rejected_parent_or_another_token_is_not():
    assert accepted(accept_hierarchically, {(0,): [B], (0, 1): [C]}) == []
    assert accepted(accept_hierarchically, {(): [A], (0,): [B._replace(token=5)]}) == [0]


def test_only_the_exact_rule_needs_the_whole_step():
    assert accepted(accept_hierarchically, {(): [A, D]}) == [0]
    assert accepted(accept_exactly, {(): [A, D]}) == []
    assert accepted(accept_exactly, {(): [A, C], (0, 2): [B]}) == [0, 1, 2]


def test_local_leap_relaxes_only_near_a_sure_position():
    guesses = [Guess(0, 9, 0.95), Guess(2, 9, 0.7), Guess(4, 9, 0.8), Guess(5, 9, 0.85)]
    revealed, rest = Policy("local-leap").split(guesses)
    assert [[guess.position for guess in part] for part in (revealed, rest)] == [[0, 4], [5, 2]]


def test_the_depth_follows_the_cost_and_the_acceptance():
    def depth(seconds, holds, rows=1):
        chooser = DepthChooser(PassCost([32, 1024], seconds, 0, 0))
        for _ in range(30):
            chooser.observe(1, holds)
        return chooser.choose([(32, 20)] * rows)

    assert depth([1, 1.1], True) == DEEPEST
    assert depth([1, 32], True) == depth([1, 1.1], False) == 0
    assert depth([1, 3], True, rows=64) < depth([1, 3], True)

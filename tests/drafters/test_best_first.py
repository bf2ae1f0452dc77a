import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_specgen.core.draft_budget import DraftBudget
from hf_specgen.drafters.best_first import grow_tree

SLOTS = st.lists(st.lists(st.floats(0.01, 0.33), min_size=3, max_size=3), min_size=1, max_size=4)


def independent_slots(slots):
    return lambda path: sorted(enumerate(slots[len(path)]), key=lambda child: -child[1])


@given(slots=SLOTS, nodes=st.integers(1, 30), width=st.integers(1, 5))
def test_the_builder_finds_the_likeliest_nodes(slots, nodes, width):
    tree = grow_tree(9, independent_slots(slots), DraftBudget.fixed(nodes, depth=len(slots)), width)
    every = [math.prod(path) for depth in range(len(slots) + 1) for path in itertools.product(*slots[:depth])]
    assert tree.chances == pytest.approx(sorted(every, reverse=True)[:nodes])
    for node in range(1, len(tree)):
        parent = tree.parents[node]
        assert parent < node
        assert tree.chances[node] == pytest.approx(tree.chances[parent] * slots[tree.depths[parent]][tree.tokens[node]])


def test_a_chain_takes_the_best_child_each_time():
    tree = grow_tree(9, independent_slots([[0.4, 0.5], [0.2, 0.1]]), DraftBudget.fixed(8, depth=2, branches=False))
    assert (tree.tokens, tree.parents) == ([9, 1, 0], [-1, 0, 1])


def test_nodes_that_are_not_worth_their_place_are_left_out():
    tree = grow_tree(9, independent_slots([[0.5, 0.2, 0.1]]), DraftBudget([0.05, 0.05, 0.15], depth=1))
    assert tree.tokens == [9, 0, 1]


def test_nothing_is_drafted_after_an_end_token():
    tree = grow_tree(
        9, independent_slots([[0.5, 0.2], [0.9]]), DraftBudget([0.0] * 8, depth=2, end_tokens=frozenset([0]))
    )
    assert (tree.tokens, tree.parents) == ([9, 0, 1, 0], [-1, 0, 0, 2])

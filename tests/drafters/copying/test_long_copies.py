"""Copies from the sequence's own text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_specgen import load_drafter
from hf_specgen.drafters.copying.automaton import SuffixAutomaton

from ...support.forced import random_text, wide_model, writing
from ...support.oracle import blurred

FILE, NEW = random_text(400), random_text(8, seed=1)
TEXTS = st.lists(st.integers(0, 2), min_size=1, max_size=30)


def longest_suffix(query, text):
    ends = range(len(text) + 1)
    return max(
        n
        for n in range(len(query) + 1)
        if any(n <= end and text[end - n : end] == query[len(query) - n :] for end in ends)
    )


@given(TEXTS, TEXTS)
def test_the_automaton_knows_the_longest_match(text, drafts):
    automaton = SuffixAutomaton()
    for count, token in enumerate(text, 1):
        automaton.add(token)
        _, length, end = suffix = automaton.repeated
        assert length == longest_suffix(text[:count], text[: count - 1])
        assert not length or (end < count and text[end - length : end] == text[count - length : count])
    for count, token in enumerate(drafts, 1):
        _, length, end = suffix = automaton.after(suffix, token)
        whole = text + drafts[:count]
        assert length == longest_suffix(whole, text)
        assert text[end - length : end] == whole[len(whole) - length :]


@pytest.mark.parametrize(
    ("answer", "passes"),
    [
        pytest.param(FILE, 8, id="none"),
        pytest.param([*FILE[:100], NEW[0], *FILE[101:250], NEW[1], *FILE[251:]], 10, id="replaced"),
        pytest.param([*FILE[:100], *FILE[140:250], *FILE[252:]], 9, id="deleted"),
        pytest.param([*FILE[:100], *NEW[:2], *FILE[100:]], 11, id="inserted"),
        pytest.param([*FILE[:100], *FILE[300:], *FILE[100:300]], 11, id="moved"),
    ],
)
def test_a_copy_is_found_again_after_an_edit(answer, passes):
    assert writing(answer, load_drafter(wide_model(), budget=64), FILE).passes <= passes


def test_a_rename_is_made_again_without_a_pass_of_its_own():
    parts = [FILE[start : start + 25] for start in range(0, 400, 25)]
    old, new = ([token for part in parts for token in [*part, *name]] for name in (NEW[:1], NEW[1:4]))
    assert writing(new, load_drafter(wide_model(), budget=64), old).passes < len(parts)


def test_text_that_repeats_itself_is_copied_from_its_own_drafts():
    assert writing(NEW[:3] * 80, load_drafter(wide_model(), budget=64), NEW[:3] * 20).passes <= 5


@pytest.mark.parametrize("retrieval", [True, False])
def test_a_draft_model_copies_only_with_retrieval(retrieval):
    drafter = load_drafter(wide_model(), blurred(wide_model()), budget=32, retrieval=retrieval)
    assert (writing(FILE[:64], drafter, FILE[:64]).passes < 10) == retrieval


@pytest.mark.usefixtures("steady_machine")
def test_the_automatic_budget_goes_past_64_nodes_along_a_copy():
    drafter = load_drafter(wide_model())
    assert max(len(one.tokens[0]) for one in writing(FILE, drafter, FILE).rounds) > 128
    assert max(len(one.trees[0]) for one in writing(random_text(30, seed=2), drafter, FILE).rounds) <= 64


def test_long_matches_that_keep_failing_are_trusted_less():
    pieces = [FILE[start : start + 9] for start in range(0, 396, 12)]
    answer = [token for piece, other in zip(pieces, random_text(33, seed=3), strict=True) for token in [*piece, other]]
    drafter = load_drafter(wide_model(), budget=64)
    depths = [max(one.trees[0].depths) for one in writing(answer, drafter, FILE).rounds]
    assert max(depths[-10:]) < max(depths[:10])

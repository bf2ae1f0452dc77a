import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hf_specgen.core.suffix_array import LONGEST_MATCH, SuffixArray, joined

TOKENS = st.sampled_from([0, 1, 255, 256, 70_000])  # which differ in their highest byte, or in their lowest


@given(st.lists(st.lists(TOKENS, max_size=40), min_size=1, max_size=3), st.lists(TOKENS, min_size=1, max_size=12))
def test_it_finds_the_longest_match_that_has_a_next_token(texts, query):
    index = SuffixArray(joined(np.array(text, np.int64) for text in texts))
    lengths = [
        length
        for text in texts
        for end in range(len(text))
        for length in range(1, min(end, len(query)) + 1)
        if text[end - length : end] == query[-length:]
    ]
    found = index.longest_matches(query)
    assert {length for _, length in found} == ({max(lengths)} if lengths else set())
    for end, length in found:
        assert (list(index.tokens[end - length : end]), index.tokens[end] >= 0) == (query[-length:], True)
    assert len(index) == sum(map(len, texts))


def test_it_tells_repeats_apart_by_a_token_far_back():
    run = [7] * (LONGEST_MATCH - 1)
    index = SuffixArray(joined(np.array([first, *run, 100 + first]) for first in range(20)))
    for first in (0, 6, 19):
        assert [index.tokens[end] for end, _ in index.longest_matches([first, *run])] == [100 + first]

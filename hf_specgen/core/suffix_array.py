"""Finds where the end of a text occurs in fixed texts, in a time that hardly depends on their size."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

SEPARATOR = -1  # before and after each text
LONGEST_MATCH = 64  # tokens that a search compares


class SuffixArray:
    """All positions, sorted by the tokens before them, read backwards. It takes 8 bytes a token and never changes."""

    def __init__(self, tokens: NDArray[Any]) -> None:
        """`tokens` are as `joined` gives them."""
        self._bytes = tokens.astype("<i4").tobytes()
        order = _sorted_positions(self.array)
        self._order = order[self.array[order] != SEPARATOR].tobytes()  # nothing could be copied from the others

    def __len__(self) -> int:
        return len(self._order) // 4

    @property
    def array(self) -> NDArray[np.int32]:
        return np.frombuffer(self._bytes, "<i4")

    @property
    def tokens(self) -> Sequence[int]:
        return memoryview(self._bytes).cast("i")

    def longest_matches(self, text: Sequence[int]) -> list[tuple[int, int]]:
        """Up to two positions that follow the longest suffix of `text` that occurs, each with that suffix's length."""
        data, order, tokens = self._bytes, memoryview(self._order).cast("i"), self.tokens
        # Reversing the bytes also puts each token's highest byte first, so that bytes compare as tokens do.
        wanted = np.array(text[-LONGEST_MATCH:], "<i4").tobytes()[::-1]
        at = bisect_left(order, wanted, key=lambda end: data[max(4 * end - len(wanted), 0) : 4 * end][::-1])
        found = [(end, common_suffix(text, tokens, end)) for end in order[max(at - 1, 0) : at + 1]]
        longest = max([1, *(length for _, length in found)])
        return [match for match in found if match[1] == longest]


def joined(texts: Iterable[NDArray[Any]]) -> NDArray[np.int32]:
    separator = np.array([SEPARATOR])
    return np.concatenate([separator, *(part for text in texts for part in (text, separator))], dtype=np.int32)


def common_suffix(text: Sequence[int], other: Sequence[int], end: int, most: int = LONGEST_MATCH) -> int:
    """How many tokens at the end of `text` equal those before `other[end]`."""
    length, most = 0, min(len(text), end, most)
    while length < most and text[-1 - length] == other[end - 1 - length]:
        length += 1
    return length


def _sorted_positions(tokens: NDArray[np.int32]) -> NDArray[np.int32]:
    """By prefix doubling: each sort ranks the positions by twice as many tokens as the one before."""
    ranks = np.concatenate([[0], tokens[:-1].view("<u4").clip(max=2**31).astype(np.int64) + 1])  # 0 is for no token
    compared = 1
    while True:
        keys = ranks << 31
        keys[compared:] += ranks[:-compared].clip(max=2**31 - 1)
        order, compared = keys.argsort(), 2 * compared
        ranks[order] = np.concatenate([[0], np.cumsum(np.diff(keys[order]) != 0)])
        if compared >= LONGEST_MATCH or ranks[order[-1]] == len(tokens) - 1:
            return order.astype(np.int32)

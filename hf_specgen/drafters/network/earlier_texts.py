"""What a network has read of recent texts, for a call that goes on from one with the target's cache already filled."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ...runner.prefix_cache import shared_length

MOST_TEXTS, MOST_BYTES = 64, 256 << 20


class EarlierText(NamedTuple):
    tokens: NDArray[np.int64]  # up to the last one that has a state
    first: int  # the position of the first one that has
    keys_values: Tensor | None
    unread: Sequence[Tensor]  # the target's states of the tokens after those

    @property
    def nbytes(self) -> int:
        return sum(one.untyped_storage().nbytes() for one in (self.keys_values, *self.unread) if one is not None)


class EarlierTexts:
    """They are found by their tokens, so a copy of a cache serves as well. Threads share it without a lock."""

    def __init__(self) -> None:
        self._texts: list[EarlierText] = []  # the newest is last

    def add(self, new: EarlierText) -> None:
        if (room := MOST_BYTES - new.nbytes) < 0:
            return
        kept = [new]
        for text in self._texts[:-MOST_TEXTS:-1]:
            is_part_of_new = shared_length(text.tokens, new.tokens) == len(text.tokens) and new.first <= text.first
            if not is_part_of_new and (room := room - text.nbytes) >= 0:
                kept.append(text)
        self._texts = kept[::-1]

    def longest(self, tokens: Sequence[int]) -> tuple[EarlierText | None, int]:
        """The text with states for the longest start of these tokens, and the length of that start."""
        wanted = np.array(tokens)
        found = [(text, length) for text in self._texts if (length := shared_length(wanted, text.tokens)) > text.first]
        return max(found, key=lambda one: (one[1], -one[0].first)) if found else (None, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return EarlierTexts, ()

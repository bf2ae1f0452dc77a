"""Keeps the keys and values of earlier texts, so that a prompt which starts like one of them is not read again."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from .kv_pool import KVPool

SHORTEST = 16  # tokens; fewer are read as quickly as they are copied
MOST_TEXTS = 256  # each is compared with every prompt


class _Part(NamedTuple):
    """Of one pool. With a sliding window, it may lack the oldest positions."""

    first: int
    buffers: list[Tensor]  # keys and values


@dataclass(eq=False)
class _Text:
    tokens: NDArray[np.int64]
    parts: list[_Part]
    nbytes: int


class PrefixCache:
    """For one model whose weights do not change. The text that has been unused for longest is dropped first."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._texts: list[_Text] = []  # the most recently used is last

    @property
    def nbytes(self) -> int:
        return sum(text.nbytes for text in self._texts)

    def longest(self, tokens: Sequence[int]) -> int:
        wanted = np.array(tokens)
        return max((shared_length(wanted, text.tokens) for text in self._texts), default=0)

    def restore(self, tokens: Sequence[int], pools: Sequence[KVPool], key: int) -> int:
        """Copy the longest known prefix of `tokens` to a new sequence in these pools. Returns its length."""
        wanted = np.array(tokens)
        usable = [
            (length, text)
            for text in self._texts
            if (length := shared_length(wanted, text.tokens)) >= SHORTEST
            and all(part.first <= _oldest(pool, length) for pool, part in zip(pools, text.parts, strict=True))
        ]
        if not usable:
            return 0
        length, text = max(usable, key=lambda one: one[0])
        for pool, part in zip(pools, text.parts, strict=True):
            oldest = _oldest(pool, length)
            pool.reserve({key: range(oldest, length if pool.shape.window else len(tokens) + 1)})
            for view, kept in zip(pool.view(key, range(oldest, length)), part.buffers, strict=True):
                view.copy_(kept[..., oldest - part.first : length - part.first, :])
        self._texts = [*(other for other in self._texts if other is not text), text]
        return length

    def store(self, tokens: Sequence[int], pools: Sequence[KVPool], key: int) -> None:
        """These are all the tokens that the sequence has in the pools."""
        if len(tokens) < SHORTEST:
            return
        new, firsts = np.array(tokens), [pool.regions[key].positions.start for pool in pools]
        nbytes = sum(pool.slot_bytes * (len(new) - first) for pool, first in zip(pools, firsts, strict=True))
        shared = [shared_length(new, text.tokens) for text in self._texts]
        if nbytes > self._most_bytes or len(new) in shared:
            return
        self._texts = [text for text, own in zip(self._texts, shared, strict=True) if own < len(text.tokens)]
        while len(self._texts) >= MOST_TEXTS or self.nbytes + nbytes > self._most_bytes:
            del self._texts[0]
        with suppress(RuntimeError):  # PyTorch's error for a lack of memory, which only a later request would feel
            parts = [
                _Part(first, [view.clone() for view in pool.view(key, range(first, len(new)))])
                for pool, first in zip(pools, firsts, strict=True)
            ]
            self._texts.append(_Text(new, parts, nbytes))


def shared_length(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    most = min(len(first), len(second))
    differs = first[:most] != second[:most]
    return int(differs.argmax()) if differs.any() else most


def _oldest(pool: KVPool, length: int) -> int:
    """The first position that the token after so many others attends to."""
    return 0 if pool.shape.window is None else max(length - pool.shape.window + 1, 0)

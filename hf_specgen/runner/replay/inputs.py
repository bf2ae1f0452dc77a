"""The host's part of a replayed round: all its inputs as arrays of fixed shapes."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.device_drafts import BITS, DEPTHS, PARENTS, Arrays, DeviceDrafts
from ...core.fixed_layout import own_bits, padded, split_into_words, words_for
from ...core.tree import MAX_NODES, Tree
from ..flat_pass import ancestor_bits
from ..kv_pool import KVPool


class PaddedRound:
    """Trees of these sizes in one row of `width` tokens. Padding repeats the last tree's root, in slots after it.

    Most rounds have the sizes of an earlier one, so `of` remembers these. Their arrays must not be changed.
    """

    def __init__(self, keys: tuple[int, ...], sizes: tuple[int, ...], width: int) -> None:
        self.keys, self.width = keys, width
        *starts, self._tokens = accumulate(sizes, initial=0)
        self.slices = {key: slice(start, start + size) for key, start, size in zip(keys, starts, sizes, strict=True)}
        self.counts = [*sizes[:-1], width - starts[-1]]  # of each sequence's tokens, with the padding
        self.rows, roots = np.repeat([range(len(keys)), starts], self.counts, axis=1)
        self._is_padding = np.arange(width) >= self._tokens
        self._offsets = np.array([0, 0, 1])[:, None] * (np.arange(width) - roots)
        nodes, most = self._offsets[2] * ~self._is_padding, min(width, MAX_NODES)
        self._words = words_for(most)
        bits = own_bits(most)[:, nodes] * (nodes > 0)  # a root is always accepted
        self._fixed = {"rows": self.rows, "nodes": nodes, "roots": roots, "own bits": bits}

    @staticmethod
    @lru_cache(maxsize=256)
    def of(keys: tuple[int, ...], sizes: tuple[int, ...], width: int) -> "PaddedRound":
        return PaddedRound(keys, sizes, width)

    def per_token(self, values: Sequence[Any]) -> NDArray[Any]:
        """From one value for each sequence."""
        return np.array(values)[self.rows]

    def tree_arrays(self, trees: Mapping[int, Tree], stays: Sequence[bool], drafts: DeviceDrafts | None) -> Arrays:
        """`stays` says for each sequence whether the device must leave its keys where they are."""
        table = np.zeros((BITS + self._words, self.width), dtype=np.int64)
        for key, place in self.slices.items():
            if drafts is None or key not in drafts.keys:
                tree = trees[key]
                table[: DEPTHS + 1, place] = tree.tokens, tree.parents, tree.depths
                table[PARENTS, place.start] = 0
                table[BITS:, place] = split_into_words(ancestor_bits(tree, None), self._words)
        if self._tokens < self.width:
            table[:, self._tokens :] = table[:, self.slices[self.keys[-1]].start, None]
        stay = self.per_token(stays) | self._is_padding if any(stays) else self._is_padding
        arrays = {**self._fixed, "table": table, "stays": stay}
        if drafts is not None:
            firsts = {key: row * drafts.nodes for row, key in enumerate(drafts.keys)}
            first = self.per_token([firsts.get(key, -1) for key in self.keys])
            arrays["is drafted"] = first >= 0
            arrays["drafted"] = (first + self._fixed["nodes"]) * arrays["is drafted"]
        return arrays

    def pool_arrays(self, pool: KVPool, lengths: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """Each token's oldest slot, its root's slot and its own; and a `Span` for each sequence."""
        slots, spans = [], []
        for (key, place), count, length in zip(self.slices.items(), self.counts, lengths, strict=True):
            oldest, root = pool.oldest_slot(key, length), pool.regions[key].origin + length
            slots.append((oldest, root, root))
            spans.append((place.start, count, oldest, root + place.stop - place.start))
        spans += [(0, 0, *spans[-1][2:])] * (padded(len(spans)) - len(spans))
        return self.per_token(slots).T + self._offsets, np.array(spans, dtype=np.int32)

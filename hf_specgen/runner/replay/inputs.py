"""The host's part of a replayed round: all its inputs as arrays of fixed shapes."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.device_drafts import BITS, DEPTHS, PARENTS, TOKENS, Arrays, DeviceDrafts
from ...core.fixed_layout import own_bits, padded, split_into_words, words_for
from ...core.tree import MAX_NODES, Tree
from ..flat_pass import ancestor_bits
from ..kv_pool import KVPool


class PaddedRound:
    """The trees in one row of `width` tokens. The padding repeats the last tree's root, in slots after that tree."""

    def __init__(self, trees: Mapping[int, Tree], width: int) -> None:
        self.trees, self.width = trees, width
        sizes = [len(tree) for tree in trees.values()]
        *starts, self.tokens = accumulate(sizes, initial=0)
        self.slices = {key: slice(start, start + size) for key, start, size in zip(trees, starts, sizes, strict=True)}
        self.counts = [*sizes[:-1], width - starts[-1]]  # of each sequence's tokens, with the padding
        self.rows = np.repeat(np.arange(len(trees)), self.counts)
        self._roots = np.repeat(starts, self.counts)
        self._offsets = np.arange(width) - self._roots
        self.nodes = self._offsets.copy()
        self.nodes[self.tokens :] = 0

    def per_token(self, values: Sequence[Any]) -> NDArray[Any]:
        """From one value for each sequence."""
        return np.array(values)[self.rows]

    def tree_arrays(self, walks: Sequence[bool], drafts: DeviceDrafts | None) -> Arrays:
        """`walks` says for each sequence whether the device may accept its nodes."""
        most = min(self.width, MAX_NODES)
        table = np.zeros((BITS + words_for(most), self.width), dtype=np.int64)
        for (key, tree), place in zip(self.trees.items(), self.slices.values(), strict=True):
            if drafts is None or key not in drafts.keys:
                table[TOKENS, place], table[PARENTS, place], table[DEPTHS, place] = (
                    tree.tokens,
                    tree.parents,
                    tree.depths,
                )
                table[PARENTS, place.start] = 0
                table[BITS:, place] = split_into_words(ancestor_bits(tree, None), len(table) - BITS)
        table[:, self.tokens :] = table[:, self._roots[-1], None]
        stays = ~self.per_token(walks)
        stays[self.tokens :] = True
        arrays = {
            "table": table,
            "rows": self.rows,
            "nodes": self.nodes,
            "roots": self._roots,
            "own bits": own_bits(most)[:, self.nodes] * (self.nodes > 0),  # a root is always accepted
            "stays": stays,
        }
        if drafts is not None:
            firsts = {key: row * drafts.nodes for row, key in enumerate(drafts.keys)}
            arrays["is drafted"] = self.per_token([key in firsts for key in self.trees])
            arrays["drafted"] = (self.per_token([firsts.get(key, 0) for key in self.trees]) + self.nodes) * arrays[
                "is drafted"
            ]
        return arrays

    def pool_arrays(self, pool: KVPool, lengths: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """Each token's oldest slot, its root's slot and its own; and a `Span` for each sequence."""
        spans = []
        for (key, place), count, length in zip(self.slices.items(), self.counts, lengths, strict=True):
            end = pool.regions[key].origin + length + place.stop - place.start
            spans.append((place.start, count, pool.oldest_slot(key, length), end))
        roots = self.per_token([pool.regions[key].origin + own for key, own in zip(self.trees, lengths, strict=True)])
        slots = np.array([self.per_token([span[2] for span in spans]), roots, roots + self._offsets])
        empty = (0, 0, *spans[-1][2:])
        return slots, np.array(spans + [empty] * (padded(len(spans)) - len(spans)), dtype=np.int32)

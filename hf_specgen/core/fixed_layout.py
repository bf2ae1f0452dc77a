"""Layouts of passes that a CUDA graph replays. All their lengths lie in device memory, and only shapes are frozen."""

import sys
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .layout import WORD, Layout
from .tree import MAX_NODES

LEAST_MASKED_SLOTS = 512


def padded(count: int) -> int:
    """The next power of two."""
    return 1 << (count - 1).bit_length()


@dataclass
class MaskSize:
    """Attention without our kernel needs a mask of a fixed size, which a graph then freezes."""

    queries: int
    slots: int
    is_used: bool = False

    @classmethod
    def holding(cls, queries: int, slots: int) -> "MaskSize":
        return cls(padded(queries), max(padded(slots), LEAST_MASKED_SLOTS))


class FixedLayout(Layout):
    def __init__(
        self,
        spans: Tensor,
        depths: Tensor,
        bits: Tensor,
        context: tuple[Tensor, Tensor],
        window: int | None,
        mask_size: MaskSize,
        places: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """
        Args:
            spans: int32 [sequences, 4], each row a `Span`.
            depths: [queries].
            bits: [words, queries], the ancestor bits.
            context: For each query, the oldest slot that its sequence can attend to, and the slot of its root.
            places: Each query's sequence and node. None if all sequences have the same number of queries.
        """
        first, stop = context
        if window is not None:
            first = (stop + depths - (window - 1)).clamp(first, stop)
        entries = torch.cat([first[None], stop[None], bits]).T.to(torch.int32, memory_format=torch.contiguous_format)
        super().__init__(entries, [])
        self.span_table, self._window, self._mask_size, self._places = spans, window, mask_size, places

    @property
    def launch_sizes(self) -> tuple[int, int]:
        return len(self.entries) if self._places else self.most_queries, sys.maxsize

    @cached_property
    def most_queries(self) -> int:
        return self._mask_size.queries if self._places else len(self.entries) // len(self.span_table)

    @cached_property
    def most_slots(self) -> int:
        self._mask_size.is_used = True
        return min(self._mask_size.slots, (self._window or sys.maxsize) + MAX_NODES)

    @cached_property
    def unpadded_queries(self) -> Tensor:
        if self._places is None:
            return torch.arange(len(self.entries), device=self.entries.device)
        return self._places[0] * self.most_queries + self._places[1]


def words_for(nodes: int) -> int:
    return -(-nodes // WORD)


@cache
def own_bits(nodes: int) -> NDArray[np.int64]:
    """[words, nodes]: each node's own bit."""
    node = np.arange(nodes)
    return (node // WORD == np.arange(words_for(nodes))[:, None]) << node % WORD


def split_into_words(bits: list[int], words: int) -> NDArray[np.uint32]:
    """[words, integers]."""
    packed = b"".join([one.to_bytes(words * 4, "little") for one in bits])
    return np.frombuffer(packed, dtype="<u4").reshape(-1, words).T

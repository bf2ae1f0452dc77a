"""What each token of a flat pass may attend to, in a few integers, however long its context is."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..utils.machine import send

WORD = 32  # ancestor bits in one integer


class Span(NamedTuple):
    """The queries of one sequence, and the slots of the KV cache that any of them attends to."""

    first_query: int
    queries: int
    first_slot: int
    end_slot: int


@dataclass
class Layout:
    """`entries` is int32 [queries, 2 + words], and each row is `first, stop, ancestor bits`.

    A query attends to the slots from `first` up to but excluding `stop`, which are its context, and to slot
    `stop + n` for each bit n that is set, which are its ancestors in the tree and itself.
    """

    entries: Tensor
    spans: list[Span]

    @cached_property
    def most_slots(self) -> int:
        return max(span.end_slot - span.first_slot for span in self.spans)

    @cached_property
    def most_queries(self) -> int:
        return max(span.queries for span in self.spans)

    @property
    def launch_sizes(self) -> tuple[int, int]:
        """The most queries and slots of one sequence that a kernel's launch has to allow for."""
        return self.most_queries, self.most_slots

    @cached_property
    def span_table(self) -> Tensor:
        return send(np.array(self.spans, dtype=np.int32), self.entries.device)

    # The rest pads the sequences to one size, for attention functions that need a mask. It is built on the device.

    @cached_property
    def padded_queries(self) -> Tensor:
        """[sequences, most queries]. A shorter sequence repeats its last query."""
        first, count = self.span_table[:, :2, None].unbind(1)
        return first + torch.arange(self.most_queries, device=first.device).minimum(count - 1)

    @cached_property
    def padded_slots(self) -> Tensor:
        """[sequences, most slots]. A shorter sequence repeats its last slot, which the mask hides."""
        first, end = self.span_table[:, 2:, None].unbind(1)
        return (first + torch.arange(self.most_slots, device=first.device)).minimum(end - 1)

    @cached_property
    def unpadded_queries(self) -> Tensor:
        """Where the real queries are in the flattened `padded_queries`."""
        places = [row * self.most_queries + np.arange(span.queries) for row, span in enumerate(self.spans)]
        return send(np.concatenate(places), self.entries.device)

    @cached_property
    def mask(self) -> Tensor:
        """Boolean [sequences, 1, most queries, most slots]."""
        entries, device = self.entries[self.padded_queries], self.entries.device
        first, stop = (entries[..., :2] - self.span_table[:, None, 2:3]).split(1, dim=-1)
        ancestors = (entries[..., 2:, None] >> torch.arange(WORD, device=device) & 1).flatten(-2).bool()
        slots = torch.arange(self.most_slots + ancestors.shape[-1], device=device)
        mask = (slots >= first) & (slots < stop)
        mask.scatter_(-1, stop + slots[: ancestors.shape[-1]], ancestors)
        return mask[:, None, :, : self.most_slots]

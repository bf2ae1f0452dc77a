"""Made-up inputs for tree attention, for its check on first use and for its benchmark."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..core.layout import WORD, Layout, Span


class Heads(NamedTuple):
    """All that a compiled kernel depends on."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    key_heads: int
    size: int
    softcap: float | None = None


@dataclass(frozen=True)
class Sample:
    """One problem in two forms: padded rows with a mask, and flat with a layout."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor
    layout: Layout
    softcap: float | None

    @classmethod
    def of(cls, kind: Heads, contexts: Sequence[int], nodes: int, window: int | None = None) -> "Sample":
        """A binary tree after each of these contexts."""
        rows, columns = len(contexts), max(contexts) + nodes
        ancestors, depths = np.eye(nodes, dtype=bool), np.log2(np.arange(nodes) + 1).astype(int)
        for node in range(1, nodes):
            ancestors[node] |= ancestors[(node - 1) // 2]
        visible = np.zeros((rows, nodes, columns), dtype=bool)
        for row, start in enumerate(contexts):
            visible[row, :, :start], visible[row, :, start : start + nodes] = True, ancestors
            if window is not None:
                places = np.concatenate([np.arange(-start, 0), depths])
                visible[row, :, : start + nodes] &= depths[:, None] - places < window
        generator = torch.Generator(kind.device).manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=kind.device).to(kind.dtype)

        query = (3 * normal(rows, nodes, kind.heads, kind.size)).transpose(1, 2)  # large, so that a wrong key shows
        key, value = normal(2, rows, kind.key_heads, columns, kind.size)
        mask = torch.from_numpy(visible).to(kind.device)[:, None]
        return cls(query, key, value, mask, _layout_of(visible, contexts, kind.device), kind.softcap)

    @property
    def scale(self) -> float:
        return self.query.shape[3] ** -0.5

    @cached_property
    def flat(self) -> tuple[Tensor, ...]:
        """The queries, keys and values, with the rows one after another."""
        return tuple(one.transpose(0, 1).flatten(1, 2)[None] for one in (self.query, self.key, self.value))

    def triton(self) -> Tensor:
        from .triton import attention  # Triton is an extra

        query, key, value = self.flat
        mixed = attention.attention(query, key, value, self.layout, self.scale, self.softcap)
        return mixed.view(len(self.query), -1, *mixed.shape[2:])

    def stock(self) -> Tensor:
        """As Transformers does it with a mask: by SDPA, which cannot cap scores, or else step by step."""
        group = self.query.shape[1] // self.key.shape[1]
        key, value = (one.repeat_interleave(group, dim=1) if group > 1 else one for one in (self.key, self.value))
        if not self.softcap:
            mixed = torch.nn.functional.scaled_dot_product_attention(self.query, key, value, self.mask)
        else:
            scores = torch.tanh(self.query @ key.mT * self.scale / self.softcap) * self.softcap
            mixed = scores.masked_fill(~self.mask, -torch.inf).softmax(-1, dtype=torch.float32).to(key.dtype) @ value
        return mixed.transpose(1, 2).contiguous()


def _layout_of(visible: NDArray[np.bool_], contexts: Sequence[int], device: torch.device) -> Layout:
    rows, nodes, columns = visible.shape
    entries, spans = [], []
    for row, context in zip(range(rows), contexts, strict=True):
        stops = np.full(nodes, row * columns + context)
        firsts = stops - visible[row, :, :context].sum(axis=1)
        ancestors = np.pad(visible[row, :, context : context + nodes], ((0, 0), (0, -nodes % WORD)))
        entries.append(np.column_stack([firsts, stops, np.packbits(ancestors, axis=1, bitorder="little").view("<i4")]))
        spans.append(Span(row * nodes, nodes, int(firsts.min()), int(stops[0]) + nodes))
    return Layout(torch.from_numpy(np.concatenate(entries).astype(np.int32)).to(device), spans)

"""Made-up inputs for tree attention, for its check on first use and for its benchmark."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...utils.machine import wait_for
from . import attention
from .layout import pack_layout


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
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor
    layout: Tensor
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

        query = (3 * normal(rows, nodes, kind.heads, kind.size)).transpose(1, 2)  # peaked, so that a wrong key shows
        key, value = normal(2, rows, kind.key_heads, columns, kind.size)
        mask, layout = (torch.from_numpy(one).to(kind.device) for one in (visible, pack_layout(visible, contexts)))
        return cls(query, key, value, mask[:, None], layout, kind.softcap)

    @property
    def scale(self) -> float:
        return self.query.shape[3] ** -0.5

    def ours(self) -> Tensor:
        return attention.attention(self.query, self.key, self.value, self.layout, self.scale, self.softcap)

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


def race(
    rivals: dict[str, Callable[[], Any]], device: torch.device, turns: int = 5, calls: int = 8
) -> dict[str, float]:
    """Seconds for a call of each, taken in turns. They include the launch, as in a model."""
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(turns + 1):
        for name, run in rivals.items():
            wait_for(device)
            start = perf_counter()
            for _ in range(calls):
                run()
            wait_for(device)
            samples[name].append((perf_counter() - start) / calls)
    return {name: median(times[1:]) for name, times in samples.items()}  # the first turn compiles

"""Where a drafter's tokens lie in its KV pool, and what they attend to. All rows have equally many."""

import torch
from torch import Tensor

from ...core.fixed_layout import FixedLayout, MaskSize
from ...runner.flat_pass import PoolPass


def plan_rows(
    context: tuple[Tensor, Tensor], first_node: int, depths: Tensor, bits: Tensor, window: int | None, size: MaskSize
) -> PoolPass:
    """
    Args:
        context: For each row, its oldest slot, and the slot of its node 0.
        first_node: The number of the first of these tokens, among all that have been stored after the context.
        depths: [tokens].
        bits: [words, rows or 1, tokens].
    """
    (oldest, stop), count = context, len(depths)
    row = torch.arange(len(stop), device=stop.device)
    slots = stop[:, None] + torch.arange(first_node, first_node + count, device=stop.device)
    spans = torch.stack([row * count, torch.full_like(row, count), oldest, slots[:, -1] + 1], dim=1).int()
    oldest, stop, depths = (one.expand(len(row), count).flatten() for one in (oldest[:, None], stop[:, None], depths))
    layout = FixedLayout(spans, depths, bits.expand(-1, len(row), -1).flatten(1), (oldest, stop), window, size)
    return PoolPass(slots.flatten(), layout, [])


class Levels:
    """Keeps track of the frontier's ancestors, as a tree's levels are stored one after another."""

    def __init__(self, own_bits: Tensor, rows: int, mask_size: MaskSize) -> None:
        """`own_bits` is [words, nodes of all levels]."""
        self._own_bits, self._mask_size = own_bits[:, None], mask_size
        self._bits = self._own_bits[..., :1].expand(-1, rows, -1)
        self._first_node = self.depth = 0

    def advance(self, parents: Tensor) -> None:
        self._first_node, self.depth = self._first_node + self._bits.shape[2], self.depth + 1
        inherited = self._bits.gather(2, parents.expand(len(self._bits), -1, -1))
        self._bits = inherited | self._own_bits.narrow(2, self._first_node, parents.shape[1])

    def plan(self, context: tuple[Tensor, Tensor], window: int | None) -> PoolPass:
        depths = torch.full_like(self._bits[0, 0], self.depth)
        return plan_rows(context, self._first_node, depths, self._bits, window, self._mask_size)

"""Rounds sizes up. A CPU compiles a kernel for each new shape of a product, which takes longer than running it."""

import torch
from torch import Tensor

ROWS = 32


def padded(rows: Tensor, multiple: int = ROWS, value: float = 0) -> Tensor:
    return torch.nn.functional.pad(rows, (0, 0) * (rows.ndim - 1) + (0, -len(rows) % multiple), value=value)

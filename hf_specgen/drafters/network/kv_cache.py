"""A drafting network's own keys and values for one text."""

import torch
from torch import Tensor


class DraftKVCache:
    """Keys and values, with tokens along the last axis but one. They are only ever added to."""

    def __init__(self) -> None:
        self.first = self.end = 0  # positions
        self.newest_aux_states = torch.empty(0)
        self._buffer = torch.empty(0, 0)

    def __len__(self) -> int:
        return self.end - self.first

    @property
    def keys_values(self) -> Tensor:
        return self._buffer[..., : len(self), :]

    def add(self, new: Tensor) -> None:
        held, needed = len(self), len(self) + new.shape[-2]
        if needed > self._buffer.shape[-2]:
            dtype = torch.float32 if new.is_cpu else new.dtype  # most CPUs multiply 16-bit numbers slowly
            grown = new.new_empty((*new.shape[:-2], needed * 5 // 4 + 64, new.shape[-1]), dtype=dtype)
            if held:
                grown[..., :held, :] = self.keys_values
            self._buffer = grown
        self._buffer[..., held:needed, :] = new
        self.end = self.first + needed

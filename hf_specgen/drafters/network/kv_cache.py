"""A drafting network's own keys and values for one text."""

import torch
from torch import Tensor

from ...runner.kv_pool import KVPool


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
        if needed > self._buffer.shape[-2] or not self._buffer.numel():
            dtype = torch.float32 if new.is_cpu else new.dtype  # most CPUs multiply 16-bit numbers slowly
            grown = new.new_empty((*new.shape[:-2], needed * 5 // 4 + 64, new.shape[-1]), dtype=dtype)
            if held:
                grown[..., :held, :] = self.keys_values
            self._buffer = grown
        self._buffer[..., held:needed, :] = new
        self.end = self.first + needed


class PooledKVCache(DraftKVCache):
    """The same in a region of a pool, where a CUDA graph can reach it."""

    def __init__(self, pool: KVPool, key: int, has_layers: bool) -> None:
        """`has_layers` says whether the network's keys and values have an axis for its layers."""
        super().__init__()
        self._pool, self.key, self._has_layers = pool, key, has_layers

    @property
    def keys_values(self) -> Tensor:
        both = torch.cat(self._pool.view(self.key, range(self.first, self.end)), dim=1)
        return both if self._has_layers else both[0]

    def add(self, new: Tensor) -> None:
        end = self.end + new.shape[-2]
        self._pool.reserve({self.key: range(self.first, end)})
        for place, states in zip(self._pool.view(self.key, range(self.end, end)), new.unbind(-4), strict=True):
            place[:, 0] = states
        self.end = end

"""The KV cache of flat passes: a few large tensors, in which each sequence has a contiguous region of slots."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..utils.machine import send

SPARE_SLOTS = 128  # the least that a region has beyond what it needs, so that it seldom has to move


class LayerShape(NamedTuple):
    heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    device: torch.device
    window: int | None

    @classmethod
    def of(cls, layer: Any, window: int | None) -> "LayerShape | None":
        """From a layer of Transformers' cache after a pass. None if it holds no keys of its own."""
        if not getattr(layer, "is_initialized", False) or (keys := layer.keys) is None:
            return None
        return cls(keys.shape[1], keys.shape[3], layer.values.shape[3], keys.dtype, keys.device, window)


class Region(NamedTuple):
    positions: range  # of the text that it can hold
    origin: int  # a position's slot is this plus the position

    @property
    def slots(self) -> slice:
        return slice(self.origin + self.positions.start, self.origin + self.positions.stop)


class KVPool:
    """Serves all the layers of one shape, so that one operation moves a token's keys in all of them."""

    def __init__(self, shape: LayerShape, layers: list[int]) -> None:
        self.shape, self.layers = shape, layers
        self.regions: dict[int, Region] = {}
        self._growth = 1.25
        self._allocate(0)

    def _allocate(self, slots: int) -> None:
        shape, sizes = self.shape, (self.shape.key_size, self.shape.value_size)
        with torch.inference_mode(False):  # a tensor from inference mode could not be written to in a later call
            self.buffers = [
                torch.empty((len(self.layers), 1, shape.heads, slots, size), dtype=shape.dtype, device=shape.device)
                for size in sizes
            ]
            self.by_layer = dict(zip(self.layers, zip(*self.buffers, strict=True), strict=True))

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers)

    @property
    def slots(self) -> int:
        return self.buffers[0].shape[3]

    @property
    def slot_bytes(self) -> int:
        shape = self.shape
        return len(self.layers) * shape.heads * (shape.key_size + shape.value_size) * shape.dtype.itemsize

    @property
    def address(self) -> tuple[int, ...]:
        """A CUDA graph is valid only for the address with which it was recorded."""
        return self.slots, *(buffer.data_ptr() for buffer in self.buffers)

    def start_with(self, slots: int) -> None:
        """Give a pool without sequences at least so many slots, and make it double when it has to grow."""
        self._growth = 2.0
        if self.slots < slots:
            self._allocate(slots)

    def oldest_slot(self, key: int, length: int) -> int:
        """The first that a token after so many others can attend to."""
        region, window = self.regions[key], self.shape.window
        return region.origin + max(region.positions.start, 0 if window is None else length - window + 1)

    def reserve(self, needed: Mapping[int, range]) -> None:
        """Make each sequence's region hold these positions. What it holds of earlier positions may be dropped."""
        grown = {
            key: range(own.start, own.stop + max(SPARE_SLOTS, len(own) // 8))
            for key, own in needed.items()
            if key not in self.regions or own.stop > self.regions[key].positions.stop
        }
        if not grown:
            return
        old, old_buffers = self.regions, self.buffers
        regions = _place({key: own for key, own in old.items() if key not in grown}, grown)
        saved = {key: self.view(key, range(grown[key].start, old[key].positions.stop)) for key in grown.keys() & old}
        self.regions = {}  # so that an interruption leaves no region whose keys are half moved
        size, end = old_buffers[0].shape[3], max(region.slots.stop for region in regions.values())
        if end > size:
            try:
                self._allocate(max(end, int(size * self._growth)))
            except torch.OutOfMemoryError:
                self._allocate(end)
            if len(regions) > len(grown):
                for buffer, old_buffer in zip(self.buffers, old_buffers, strict=True):
                    buffer[..., :size, :] = old_buffer
        else:  # a new region may overlap the old ones
            saved = {key: [one.clone() for one in own] for key, own in saved.items()}
        for key in grown:
            for which, buffer in enumerate(self.buffers):
                region = buffer[..., regions[key].slots, :]
                region.zero_()  # a mask does not hide a NaN, and another sequence may have left one here
                if key in saved:
                    region[..., : saved[key][which].shape[3], :] = saved[key][which]
        self.regions = regions

    def view(self, key: int, positions: range) -> list[Tensor]:
        """The keys and the values, each as [layers, 1, heads, positions, size]."""
        origin = self.regions[key].origin
        return [buffer[..., origin + positions.start : origin + positions.stop, :] for buffer in self.buffers]

    def move(self, moves: Sequence[tuple[int, int, int]]) -> None:
        """Each move is a sequence's key, the position to copy, and its new position."""
        origins = np.array([self.regions[key].origin for key, _, _ in moves])
        self.copy_slots(*send(np.array(moves).T[1:] + origins, self.shape.device))

    def copy_slots(self, sources: Tensor, places: Tensor) -> None:
        for buffer in self.buffers:
            buffer.index_copy_(3, places, buffer.index_select(3, sources))


def _place(regions: dict[int, Region], new: Mapping[int, range]) -> dict[int, Region]:
    """Adds each new region in the first gap that is large enough. The last gap has no end."""
    taken = sorted((region.slots.start, region.slots.stop) for region in regions.values())
    starts, ends = [0, *(stop for _, stop in taken)], [*(start for start, _ in taken), float("inf")]
    for key, positions in new.items():
        gap = next(gap for gap, end in enumerate(ends) if end - starts[gap] >= len(positions))
        regions[key] = Region(positions, starts[gap] - positions.start)
        starts[gap] += len(positions)
    return regions

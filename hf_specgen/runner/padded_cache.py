"""The KV cache of padded passes. It grows in place, and each row has a length of its own."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

SPARE_COLUMNS = 128


@dataclass
class Cursor:
    """Where the current pass writes. All layers share one. Columns count from the start of the text."""

    ends: list[int]  # committed columns of each row; rows that still run come first
    active: int
    pending: int = 0  # columns scored after each row's end, and not yet committed or dropped
    index: tuple[Tensor, Tensor] | None = None  # (rows, columns) to write, if the ends differ
    claimed_extra: int = 0  # added to the reported length, to find models that take positions from it

    @property
    def shortest(self) -> int:
        return min(self.ends[: self.active])

    @property
    def longest(self) -> int:
        return max(self.ends[: self.active])

    def first_visible(self, window: int | None) -> int:
        return 0 if window is None else max(0, self.shortest - window + 1)


class PaddedLayer(DynamicLayer):
    """Replaces one layer of Transformers' cache during a call, and refills that layer afterwards."""

    def __init__(self, original: Any, cursor: Cursor, window: int | None, empty: bool) -> None:
        """`empty` frees the original's keys. The caller's cache keeps them, or an interruption would lose them."""
        super().__init__()
        self.is_initialized, self.is_sliding = True, original.is_sliding
        self._original, self._cursor, self._window = original, cursor, window
        self._prefilled = int(original.get_seq_length())
        held = min(self._prefilled, original.keys.shape[-2])
        self._first = self._prefilled - held  # the column at index 0 of the buffers
        self._buffers = [original.keys[:, :, :held], original.values[:, :, :held]]
        self._resize(self._first, self._prefilled)
        if not isinstance(original, StaticLayer):
            original.keys, original.values = (None if empty else buffer[:, :, :held] for buffer in self._buffers)

    def _resize(self, first: int, end: int) -> None:
        size, buffers = end - first, []
        for old in self._buffers:
            # Zeros, because a mask does not hide a NaN that was left in unused memory.
            buffers.append(old.new_zeros((*old.shape[:2], size + max(SPARE_COLUMNS, size // 8), old.shape[3])))
            kept = old[:, :, first - self._first :]
            buffers[-1][:, :, : kept.shape[2]] = kept
        self._buffers, self._first = buffers, first

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        cursor = self._cursor
        end = cursor.longest + cursor.pending
        if end - self._first > self._buffers[0].shape[2]:
            forgets = type(self._original) is DynamicSlidingWindowLayer
            first = max(self._first, min(cursor.ends) - self._original.sliding_window + 1) if forgets else self._first
            self._resize(first, max(end, self._first + self._buffers[0].shape[2]))
        end -= self._first
        begin = cursor.first_visible(self._window) - self._first
        views = []
        for buffer, states in zip(self._buffers, (key_states, value_states), strict=True):
            if cursor.index is None:
                buffer[: cursor.active, :, end - states.shape[2] : end] = states
            else:
                rows, columns = (part.to(buffer.device) for part in cursor.index)
                buffer[rows, :, columns - self._first] = states.transpose(1, 2)
            views.append(buffer[: cursor.active, :, begin:end])
        self.keys, self.values = views
        return views[0], views[1]

    def get_seq_length(self) -> int:
        return self._cursor.longest + self._cursor.claimed_extra

    def committed(self, row: int) -> list[Tensor]:
        return [buffer[row, None, :, : self._cursor.ends[row] - self._first] for buffer in self._buffers]

    def move(self, rows: Tensor, sources: Tensor, places: Tensor) -> None:
        device = self._buffers[0].device
        rows, sources, places = rows.to(device), sources.to(device), places.to(device)
        if self._first:
            sources, places = sources - self._first, places - self._first
        for buffer in self._buffers:
            buffer[rows, :, places] = buffer[rows, :, sources]

    def reorder_rows(self, order: list[int]) -> None:
        self.keys = self.values = None
        self._buffers = [buffer[order] for buffer in self._buffers]

    def hand_back(self, length: int) -> None:
        original = self._original
        keys, values = (buffer[:, :, : length - self._first] for buffer in self._buffers)
        if isinstance(original, StaticLayer):
            if (new := length - int(original.get_seq_length())) > 0:
                original.update(keys[:, :, -new:], values[:, :, -new:])
            return
        if original.is_sliding:
            original.cumulative_length = length
            keys, values = (states[:, :, -original.sliding_window + 1 :] for states in (keys, values))
        original.keys, original.values = keys, values


class StaticPaddedLayer(PaddedLayer):
    """Its buffers keep their shape and address. Indices are tensors: Python integers would force a recompilation."""

    def reserve(self, columns: int) -> None:
        for which, old in enumerate(self._buffers):
            new = self._buffers[which] = old.new_zeros((*old.shape[:2], columns, old.shape[3]))
            kept = old[:, :, : columns - self._first]
            new[:, :, self._first : self._first + kept.shape[2]] = kept
            torch._dynamo.mark_static_address(new)  # or a CUDA graph would not write to it
        self._first = 0
        self.keys, self.values = self._buffers

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        assert self._cursor.index is not None
        rows, columns = (part.to(key_states.device) for part in self._cursor.index)
        for buffer, states in zip(self._buffers, (key_states, value_states), strict=True):
            buffer[rows, :, columns] = states.transpose(1, 2)
        keys, values = self._buffers
        return keys[: len(rows)], values[: len(rows)]

    def get_seq_length(self) -> int:
        return self._buffers[0].shape[2] + self._cursor.claimed_extra

    def reorder_rows(self, order: list[int]) -> None:
        for buffer in self._buffers:
            buffer[: len(order)] = buffer[order]

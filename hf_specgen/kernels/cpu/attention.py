"""Attention for trees of queries, reading the keys and values where they lie in the cache.

Each query first lists the slots that it attends to, and then goes through them in the order of the text. Its
result is therefore the same, bit for bit, whichever tree it is a part of.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from ...core.layout import WORD, Layout
from . import simd
from .host import FLOAT32, STORAGE, compile_kernel

TILE = 16  # queries of one key head that are taken together, so that its keys and values are fetched once
BLOCK = 64  # keys that a tile works on at a time: they stay in the level 1 cache
LOOKAHEAD = 16  # keys between a request to memory and its use
Integers = tuple[int, ...]


def fits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, lanes: int) -> bool:
    """The kernel does not check its addresses, so everything about the tensors is checked here."""
    if query.ndim != 4 or key.ndim != 4 or key.shape != value.shape:
        return False
    batch, heads, queries, size = query.shape
    if mask is not None and not (
        mask.dtype == torch.bool
        and mask.shape in ((batch, 1, queries, key.shape[2]), (1, 1, queries, key.shape[2]))
        and mask.stride(3) == 1
    ):
        return False
    return (
        query.dtype in STORAGE
        and query.dtype == key.dtype == value.dtype
        and query.is_cpu
        and key.is_cpu
        and (batch, size) == (key.shape[0], key.shape[3])
        and heads % key.shape[1] == 0
        and size % (2 * lanes) == 0
        and size <= 256
        and query.stride(3) == key.stride(3) == value.stride(3) == 1
    )


def attention(
    query: Tensor, key: Tensor, value: Tensor, visible: Layout | Tensor | None, scale: float, *, lanes: int
) -> Tensor:
    """Takes [batch, heads, tokens, size] that pass `fits`, and gives [batch, tokens, heads, size].

    `visible` is the layout of a flat pass, or a boolean mask, or None if every query attends to every key.
    """
    batch, heads, queries, size = query.shape
    layout, mask, keys = (0, 0), (0, 0, 0), key.shape[2]
    if isinstance(visible, Layout):
        layout, keys = (visible.entries.data_ptr(), visible.entries.shape[1]), visible.most_slots
    elif visible is not None:
        mask = (visible.data_ptr(), visible.stride(0) * (len(visible) > 1), visible.stride(2))
    result = query.new_empty((batch, queries, heads, size))
    build_attention(query.dtype, lanes, size)(
        (query.data_ptr(), *query.stride()[:3]),
        (key.data_ptr(), *key.stride()[:3]),
        (value.data_ptr(), *value.stride()[:3]),
        layout,
        mask,
        result.data_ptr(),
        (batch, heads, heads // key.shape[1], queries, keys),
        float(scale),
        torch.get_num_threads(),
    )
    return result


@cache
def build_attention(dtype: torch.dtype, lanes: int, size: int) -> Callable[..., int]:
    storage, itemsize = int(STORAGE[dtype]), dtype.itemsize

    def attention(
        query: Integers,
        key: Integers,
        value: Integers,
        layout: Integers,
        mask: Integers,
        result: int,
        shape: Integers,
        scale: float,
        threads: int,
    ) -> int:
        batch, heads, group, queries, keys = shape
        stacked, tasks = queries * group, batch * heads * queries  # a task is one head of one query
        padded = (keys + LOOKAHEAD + lanes) // 16 * 16 + 16
        all_slots = np.empty((threads, TILE, padded), np.int32)
        all_counts = np.empty((threads, TILE), np.int64)
        scratch = np.empty((threads, TILE * (padded + size + 16) + lanes * lanes), np.float32)
        key_step, value_step = key[3] * itemsize, value[3] * itemsize
        for worker in prange(threads):
            thread: Any = np.int64(worker)
            slots, counts = all_slots[thread], all_counts[thread]
            scores = np.int64(scratch[thread].ctypes.data)
            sums = scores + TILE * padded * 4  # each query's weighted values, and then the sum of its weights
            products = sums + TILE * (size + 16) * 4
            task, last_task = thread * tasks // threads, (thread + 1) * tasks // threads
            while task < last_task:
                row, key_head, first = task // (heads * queries), task // stacked % (heads // group), task % stacked
                members = min(TILE, stacked - first, last_task - task)
                key_base = key[0] + (row * key[1] + key_head * key[2]) * itemsize
                value_base = value[0] + (row * value[1] + key_head * value[2]) * itemsize

                # List the slots of each query.
                longest, tile_stop = 0, 0
                for member in range(members):
                    token, count = (first + member) // group, 0
                    if layout[0]:
                        entry = layout[0] + token * layout[1] * 4
                        begin, stop = simd.load_int(entry), simd.load_int(entry + 4)
                        if member and stop != tile_stop:  # another sequence shares no keys with this tile
                            members = member
                            break
                        count, tile_stop = stop - begin, stop
                        for index in range(count):
                            slots[member, index] = begin + index
                        for word in range(layout[1] - 2):
                            bits, node = simd.load_int(entry + 8 + 4 * word) & 0xFFFFFFFF, word * WORD
                            while bits:
                                slots[member, count] = stop + node
                                count, bits, node = count + (bits & 1), bits >> 1, node + 1
                    else:
                        for index in range(keys):
                            slots[member, count] = index
                            count += mask[0] == 0 or simd.is_set(mask[0] + row * mask[1] + token * mask[2] + index)
                    for index in range(count, count + lanes + LOOKAHEAD):  # the loops below read past the end
                        slots[member, index] = slots[member, count - 1] if count else 0
                    counts[member], longest = count, max(longest, count)

                # Multiply each query with its keys.
                for block in range(0, longest, BLOCK):
                    for member in range(members):
                        token, head = (first + member) // group, key_head * group + (first + member) % group
                        place = query[0] + (row * query[1] + head * query[2] + token * query[3]) * itemsize
                        vector = simd.load_unordered(place, storage, lanes, size)
                        for index in range(block, min(block + BLOCK, counts[member]), lanes):
                            for lane in range(lanes):
                                if member == 0:
                                    ahead = key_base + slots[0, index + lane + LOOKAHEAD] * key_step
                                    for line in range(0, size * itemsize, 64):
                                        simd.prefetch(ahead + line)
                                        simd.prefetch(value_base + slots[0, index + lane] * value_step + line)
                                place = key_base + slots[member, index + lane] * key_step
                                partial = simd.dot(vector, simd.load_unordered(place, storage, lanes, size), lanes)
                                simd.store(products + lane * lanes * 4, partial, FLOAT32)
                            found = simd.multiply(simd.load_sums(products, lanes), simd.splat(np.float32(scale), lanes))
                            simd.store(scores + (member * padded + index) * 4, found, FLOAT32)

                # The softmax, except for its division.
                for member in range(members):
                    begin, end = scores + member * padded * 4, scores + (member * padded + counts[member]) * 4
                    simd.store(end, simd.splat(np.float32(-np.inf), lanes), FLOAT32)
                    peaks = simd.splat(np.float32(-3e38), lanes)
                    for place in range(begin, end, lanes * 4):
                        peaks = simd.maximum(peaks, simd.load(place, FLOAT32, lanes))
                    shift, totals = simd.splat(-simd.largest(peaks), lanes), simd.splat(np.float32(0), lanes)
                    for place in range(begin, end, lanes * 4):
                        powers = simd.exp(simd.add(simd.load(place, FLOAT32, lanes), shift))
                        simd.store(place, powers, FLOAT32)
                        totals = simd.add(totals, powers)
                    simd.store(sums + member * (size + 16) * 4, simd.splat(np.float32(0), size), FLOAT32)
                    simd.store(sums + (member * (size + 16) + size) * 4, totals, FLOAT32)

                # Add up the values, by their weights.
                weights = scratch[thread]
                for block in range(0, longest, BLOCK):
                    for member in range(members):
                        mixed = simd.load(sums + member * (size + 16) * 4, FLOAT32, size)
                        for index in range(block, min(block + BLOCK, counts[member])):
                            place = value_base + slots[member, index] * value_step
                            weight = simd.splat(weights[np.uint64(member * padded + index)], size)
                            mixed = simd.fma(weight, simd.load_unordered(place, storage, lanes, size), mixed)
                        simd.store(sums + member * (size + 16) * 4, mixed, FLOAT32)

                for member in range(members):
                    token, head = (first + member) // group, key_head * group + (first + member) % group
                    place = sums + member * (size + 16) * 4
                    total = max(simd.total(simd.load(place + size * 4, FLOAT32, lanes)), np.float32(1))  # 0 if no keys
                    mixed = simd.multiply(simd.load(place, FLOAT32, size), simd.splat(np.float32(1) / total, size))
                    place = result + ((row * queries + token) * heads + head) * size * itemsize
                    simd.store(place, simd.reorder(mixed, storage, lanes), storage)
                task += members
        return scratch.size

    return compile_kernel(attention, storage, lanes, size)

"""Masked attention for a few queries, reading keys and values where they lie in the cache."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from numba import prange
from torch import Tensor

from . import simd
from .host import FLOAT32, STORAGE, compile_kernel

LOOKAHEAD = 16  # keys between a request to memory and its use
Strides = tuple[int, ...]


def fits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, lanes: int) -> bool:
    """The kernel trusts its addresses, so everything about the layout is checked here."""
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
        and (batch, size) == (key.shape[0], key.shape[3])
        and heads % key.shape[1] == 0
        and size % (2 * lanes) == 0
        and size <= 256
        and query.stride(3) == key.stride(3) == value.stride(3) == 1
    )


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, *, lanes: int) -> Tensor:
    """Takes [batch, heads, tokens, size] that pass `fits`, and gives [batch, tokens, heads, size]."""
    batch, heads, queries, size = query.shape
    result = query.new_empty((batch, queries, heads, size))
    build_attention(query.dtype, lanes, size)(
        (query.data_ptr(), *query.stride()[:3]),
        (key.data_ptr(), *key.stride()[:3]),
        (value.data_ptr(), *value.stride()[:3]),
        (0, 0, 0) if mask is None else (mask.data_ptr(), mask.stride(0) * (len(mask) > 1), mask.stride(2)),
        result.data_ptr(),
        (batch, heads, heads // key.shape[1], queries, key.shape[2]),
        float(scale),
        torch.get_num_threads(),
    )
    return result


@cache
def build_attention(dtype: torch.dtype, lanes: int, size: int) -> Callable[..., int]:
    storage, itemsize = int(STORAGE[dtype]), dtype.itemsize

    def attention(
        query: Strides,
        key: Strides,
        value: Strides,
        mask: Strides,
        result: int,
        shape: Strides,
        scale: float,
        threads: int,
    ) -> int:
        batch, heads, group, queries, keys = shape
        padded = -(-keys // lanes) * lanes
        scratch = np.empty((threads, padded), np.float32)
        tasks = batch * heads * queries
        for worker in prange(threads):
            thread = np.int64(worker)
            weights = scratch[thread]
            address = np.int64(weights.ctypes.data)
            # Neighbouring tasks share their keys, so only the first of them waits for memory.
            for task in range(thread * tasks // threads, (thread + 1) * tasks // threads):
                row, head, token = task // (heads * queries), task // queries % heads, task % queries
                first_key = key[0] + (row * key[1] + head // group * key[2]) * itemsize
                first_value = value[0] + (row * value[1] + head // group * value[2]) * itemsize
                visible = mask[0] + row * mask[1] + token * mask[2]
                place = query[0] + (row * query[1] + head * query[2] + token * query[3]) * itemsize
                question = simd.load_unordered(place, storage, lanes, size)
                cold = token == 0 and head % group == 0

                for index in range(keys):
                    if cold:
                        for line in range(0, size * itemsize, 64):
                            simd.prefetch(first_key + (index + LOOKAHEAD) * key[3] * itemsize + line)
                            simd.prefetch(first_value + index * value[3] * itemsize + line)
                    if mask[0] == 0 or simd.is_set(visible + index):
                        answer = simd.load_unordered(first_key + index * key[3] * itemsize, storage, lanes, size)
                        weights[index] = simd.dot(question, answer, lanes) * np.float32(scale)
                    else:
                        weights[index] = -np.inf
                for index in range(keys, padded):
                    weights[index] = -np.inf

                peaks = simd.splat(np.float32(-3e38), lanes)
                for index in range(0, padded, lanes):
                    peaks = simd.maximum(peaks, simd.load(address + index * 4, FLOAT32, lanes))
                shift = simd.splat(-simd.largest(peaks), lanes)
                totals = simd.splat(np.float32(0), lanes)
                for index in range(0, padded, lanes):
                    powers = simd.exp(simd.add(simd.load(address + index * 4, FLOAT32, lanes), shift))
                    simd.store(address + index * 4, powers, FLOAT32)
                    totals = simd.add(totals, powers)

                mixed = simd.splat(np.float32(0), size)
                for index in range(keys):
                    if weights[index] != 0:
                        content = simd.load_unordered(first_value + index * value[3] * itemsize, storage, lanes, size)
                        mixed = simd.fma(simd.splat(weights[index], size), content, mixed)
                total = max(simd.total(totals), np.float32(1))  # 0 for a query that sees nothing
                mixed = simd.multiply(mixed, simd.splat(np.float32(1) / total, size))
                place = result + ((row * queries + token) * heads + head) * size * itemsize
                simd.store(place, simd.reorder(mixed, storage, lanes), storage)
        return scratch.size

    return compile_kernel(attention, storage, lanes, size)

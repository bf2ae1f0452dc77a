"""Rounds a weight matrix to our low-bit format."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from .. import simd
from ..host import FLOAT32, STORAGE, compile_kernel
from ..simd import add, divide, fma, load, load_repeated, maximum, minimum, multiply, rounded, splat, store, subtract
from .format import GROUP, LINE, PANEL, SCALE_BYTES, panel_bytes

CLIPS, CLIP = 3, 0.4  # each end of a group's range is tried as it is, and moved inwards by multiples of CLIP steps


def quantise(weight: Tensor, scales: Tensor, importance: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The panels and the row scales of `weight * scales`. Errors count by the `importance` of their input."""
    (outputs, features), weight = weight.shape, weight.detach().contiguous()
    panels = -(-outputs // PANEL)
    packed = _aligned(panels * panel_bytes(features, bits))
    row_scales = weight.new_empty(panels * PANEL, dtype=torch.float32)
    scales, importance = scales.float().contiguous(), importance.float().contiguous()
    addresses = [one.data_ptr() for one in (weight, scales, importance, packed, row_scales)]
    build_quantise(weight.dtype, bits)(*addresses, outputs, features, torch.get_num_threads())
    return packed, row_scales


def _aligned(size: int) -> Tensor:
    """Bytes that start on a cache line. They come from NumPy, which asks for huge pages."""
    memory = np.empty(size + LINE, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % LINE :][:size])


@cache
def build_quantise(dtype: torch.dtype, bits: int) -> Callable[..., int]:
    storage, itemsize = int(STORAGE[dtype]), dtype.itemsize
    top, half = 2**bits - 1, 2 ** (bits - 1)

    def quantise(
        weight: int, scales: int, importance: int, packed: int, row_scales: int, outputs: int, size: int, threads: int
    ) -> int:
        groups, panels = size // GROUP, -(-outputs // PANEL)
        scratch = np.empty((threads, size + 2 * groups, PANEL), np.float32)
        for worker in prange(threads):
            thread: Any = np.int64(worker)
            tile = np.int64(scratch[thread].ctypes.data)  # a panel's weights, with one vector for each input
            ends = tile + size * LINE
            zero, one, most = splat(np.float32(0), PANEL), splat(np.float32(1), PANEL), splat(np.float32(top), PANEL)
            byte, centre = splat(np.float32(255), PANEL), splat(np.float32(half), PANEL)
            for panel in range(thread * panels // threads, (thread + 1) * panels // threads):
                row_scale = splat(np.float32(1e-30), PANEL)
                for group in range(groups):
                    for lane in range(PANEL):
                        source = weight + (min(panel * PANEL + lane, outputs - 1) * size + group * GROUP) * itemsize
                        for index in range(GROUP):
                            value = load(source + index * itemsize, storage, 1)
                            store(tile + (group * GROUP + index) * LINE + lane * 4, value, FLOAT32)
                    low, high = zero, zero
                    for index in range(group * GROUP, (group + 1) * GROUP):
                        values = multiply(
                            load(tile + index * LINE, FLOAT32, PANEL), load_repeated(scales + index * 4, PANEL)
                        )
                        store(tile + index * LINE, values, FLOAT32)
                        low, high = minimum(low, values), maximum(high, values)
                    store(ends + 2 * group * LINE, subtract(zero, low), FLOAT32)
                    store(ends + (2 * group + 1) * LINE, high, FLOAT32)
                    needed = maximum(divide(subtract(high, low), most), divide(subtract(zero, low), centre))
                    row_scale = maximum(row_scale, divide(needed, byte))
                store(row_scales + panel * LINE, row_scale, FLOAT32)

                levels = packed + panel * groups * (bits * LINE + SCALE_BYTES)
                for group in range(groups):
                    first, weights = tile + group * GROUP * LINE, importance + group * GROUP * 4
                    below = divide(load(ends + 2 * group * LINE, FLOAT32, PANEL), row_scale)
                    above = divide(load(ends + (2 * group + 1) * LINE, FLOAT32, PANEL), row_scale)
                    clip = multiply(add(below, above), splat(np.float32(CLIP / top), PANEL))
                    least_error, best_step, best_offset = splat(np.float32(np.inf), PANEL), one, zero
                    for choice in range(CLIPS * CLIPS):
                        bottom = subtract(below, multiply(clip, splat(np.float32(choice // CLIPS), PANEL)))
                        offset = minimum(maximum(rounded(divide(bottom, centre)), zero), byte)
                        end = subtract(above, multiply(clip, splat(np.float32(choice % CLIPS), PANEL)))
                        step = minimum(maximum(rounded(divide(fma(offset, centre, end), most)), one), byte)
                        factor, shift = divide(one, multiply(step, row_scale)), divide(multiply(offset, centre), step)
                        error = zero
                        for index in range(GROUP):
                            exact = fma(load(first + index * LINE, FLOAT32, PANEL), factor, shift)
                            miss = subtract(exact, minimum(maximum(rounded(exact), zero), most))
                            error = fma(multiply(miss, miss), load_repeated(weights + index * 4, PANEL), error)
                        error = multiply(error, multiply(step, step))
                        best_step = simd.where_less(error, least_error, step, best_step)
                        best_offset = simd.where_less(error, least_error, offset, best_offset)
                        least_error = minimum(error, least_error)

                    simd.store_bytes(levels + groups * bits * LINE + group * SCALE_BYTES, best_step)
                    simd.store_bytes(levels + groups * bits * LINE + group * SCALE_BYTES + PANEL, best_offset)
                    factor = divide(one, multiply(best_step, row_scale))
                    shift = divide(multiply(best_offset, centre), best_step)
                    for index in range(GROUP):
                        exact = fma(load(first + index * LINE, FLOAT32, PANEL), factor, shift)
                        level = minimum(maximum(rounded(exact), zero), most)
                        if bits == 4 and index & 4:  # into the high half of an earlier level's byte
                            earlier = first + (index - 4) * LINE
                            store(earlier, fma(level, add(most, one), load(earlier, FLOAT32, PANEL)), FLOAT32)
                        else:
                            store(first + index * LINE, level, FLOAT32)
                    for line in range(bits):
                        at = first + line * (GROUP // bits) * LINE
                        four = (
                            load(at, FLOAT32, PANEL),
                            load(at + LINE, FLOAT32, PANEL),
                            load(at + 2 * LINE, FLOAT32, PANEL),
                            load(at + 3 * LINE, FLOAT32, PANEL),
                        )
                        simd.store_interleaved_bytes(levels + (group * bits + line) * LINE, four)
        return scratch.size

    return compile_kernel(quantise, storage, bits)

"""A linear layer on our low-bit weights. Its inputs are rounded to bytes, so that the products are integer ones."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import prange

from .. import simd
from ..host import FLOAT32, STORAGE, compile_kernel
from ..simd import load, splat, store
from .format import GROUP, INPUT_BYTES, LINE, PANEL, SCALE_BYTES, largest_input
from .tiles import TILE_ROWS, multiply_panel


@cache
def build_low_bit_linear(dtype: torch.dtype, lanes: int, bits: int, has_dot: bool) -> Callable[..., int]:
    """The kernel computes `weights @ ((inputs - means) * factors) + bias`, and with `adds` adds that to the result.

    `channels` holds the means and then the factors, and `per_output` the row scales and then the bias, in float32.
    `outputs` is a multiple of `PANEL`.
    """
    storage, itemsize = int(STORAGE[dtype]), dtype.itemsize
    tile_rows, limit, half, dot = TILE_ROWS[lanes], largest_input(bits), 2 ** (bits - 1), int(has_dot)

    def low_bit_linear(
        packed: int,
        per_output: int,
        channels: int,
        outputs: int,
        features: int,
        inputs: int,
        result: int,
        rows: int,
        adds: int,
        threads: int,
    ) -> int:
        groups, panels, tiles = features // GROUP, outputs // PANEL, -(-rows // tile_rows)
        group_size = bits * LINE + SCALE_BYTES
        scratch = np.empty(threads * (tile_rows + 1) * LINE + groups * rows * INPUT_BYTES + LINE, np.uint8)
        all_sums = (np.int64(scratch.ctypes.data) + LINE - 1) // LINE * LINE
        rounded = all_sums + threads * (tile_rows + 1) * LINE

        for group in range(groups):
            means = load(channels + group * GROUP * 4, FLOAT32, GROUP)
            factors = load(channels + (features + group * GROUP) * 4, FLOAT32, GROUP)
            for row in range(rows):
                values = load(inputs + (row * features + group * GROUP) * itemsize, storage, GROUP)
                values = simd.multiply(simd.subtract(values, means), factors)
                scale = max(simd.largest(simd.absolute(values)), np.float32(1e-30)) * np.float32(1 / limit)
                values = simd.rounded(simd.multiply(values, splat(np.float32(1) / scale, GROUP)))
                place = rounded + (group * rows + row) * INPUT_BYTES
                simd.store_bytes(place, values)
                store(place + GROUP, splat(scale, 1), FLOAT32)
                store(place + GROUP + 4, splat(np.float32(-half) * scale * simd.total(values), 1), FLOAT32)

        for worker in prange(threads):
            thread: Any = np.int64(worker)
            sums = all_sums + thread * (tile_rows + 1) * LINE
            for panel in range(thread * panels // threads, (thread + 1) * panels // threads):
                start = packed + panel * groups * group_size
                row_scales = load(per_output + panel * LINE, FLOAT32, PANEL)
                bias = load(per_output + outputs * 4 + panel * LINE, FLOAT32, PANEL)
                for tile in range(tiles):
                    top = tile * rows // tiles
                    height = (tile + 1) * rows // tiles - top
                    # Each tile prefetches its share of the next panel, so that memory never waits for the arithmetic.
                    ahead = start + groups * group_size + tile * groups * group_size // tiles
                    operands = (
                        start,
                        groups,
                        rounded + top * INPUT_BYTES,
                        rows * INPUT_BYTES,
                        sums,
                        ahead,
                        group_size // tiles,
                    )
                    multiply_panel(lanes, bits, dot, height, operands)
                    for done in range(height):
                        target = result + ((top + done) * outputs + panel * PANEL) * itemsize
                        found = simd.fma(load(sums + done * LINE, FLOAT32, PANEL), row_scales, bias)
                        store(target, simd.add(found, load(target, storage, PANEL)) if adds else found, storage)
        return scratch.size  # keeps `scratch` alive: Numba cannot see it used through its address

    return compile_kernel(low_bit_linear, storage, lanes, bits, dot)

"""A linear layer that reads its weights once, in place, for all the rows of its input.

Each row's sums are taken in the same order however many rows there are, so a token's result does
not depend on the size of its tree.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from numba import prange
from torch import Tensor

from .host import FLOAT32, STORAGE, compile_kernel
from .simd import add, load, load_half, load_sums, store
from .tiles import TILE_WIDTHS, multiply_panel, panel_size

SPAN = 16384  # bytes of input that a tile works on at a time, so that they stay in the level 1 cache
# Prefetch strategies for inputs whose rows fit in one tile: (bytes ahead in each weight row, whether the prefetch is
# non-temporal). "panel" prefetches the whole next panel of weights instead. Inputs with more rows always use "panel".
PREFETCHES = {"panel": (0, 0), "near": (1024, 0), "bypass": (2048, 1)}
# Rows per sweep over the weights; with this many, arithmetic hides the cost of rereading them, and the sums still fit
# in cache.
MOST_ROWS = 72


def fits(weight: Tensor, lanes: int) -> bool:
    outputs, features = weight.shape
    return outputs >= panel_size(lanes) and features > 0 and features % (2 * lanes) == 0


def linear(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, *, lanes: int, paired: bool = False, prefetch: str = "panel"
) -> Tensor:
    """`weight` must pass `fits`; it and `bias` are contiguous, with the dtype of `inputs`.

    `paired` multiplies bfloat16 numbers as they are, with the dot instruction of AVX512-BF16.
    `prefetch` is one of `PREFETCHES`. Processors differ in which is fastest.
    """
    outputs, features = weight.shape
    inputs = inputs.contiguous()
    result = inputs.new_empty((*inputs.shape[:-1], outputs))
    build_linear(weight.dtype, lanes, paired)(
        inputs.data_ptr(),
        weight.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        result.data_ptr(),
        inputs.numel() // features,
        outputs,
        features,
        torch.get_num_threads(),
        *PREFETCHES[prefetch],
    )
    return result


@cache
def build_linear(dtype: torch.dtype, lanes: int, paired: bool) -> Callable[..., int]:
    storage, itemsize = int(STORAGE[dtype]), dtype.itemsize
    panel, tile_rows, step = panel_size(lanes), len(TILE_WIDTHS[lanes]), 2 * lanes
    pairs, packed_size = int(paired), 2 if paired else 4

    def linear(
        inputs: int,
        weight: int,
        bias: int,
        result: int,
        all_rows: int,
        outputs: int,
        features: int,
        threads: int,
        lead: int,
        bypass: int,
    ) -> int:
        steps, stride = features // step, features * itemsize
        spans, panels = -(-features * packed_size * min(all_rows, 4) // SPAN), -(-outputs // panel)
        # Prefetching along each row needs the input in one span, which may not fit in the level 1 cache. Only wide
        # tiles are fast enough with inputs from the level 2 cache: on AVX2, those of one or two rows.
        streams = lead > 0 and all_rows <= tile_rows and (spans == 1 or lanes == 16 or all_rows <= 2)
        spans = 1 if streams else spans
        scratch = np.empty(min(all_rows, MOST_ROWS) * (features + threads * panel * lanes) + 16, np.float32)
        packed = (np.int64(scratch.ctypes.data) + 63) // 64 * 64

        for first_row in range(0, all_rows, MOST_ROWS):
            rows = min(MOST_ROWS, all_rows - first_row)
            groups = -(-rows // tile_rows)
            for group in range(groups):
                top = group * rows // groups
                height = (group + 1) * rows // groups - top
                for row in range(height):
                    for index in range(steps):
                        source = inputs + (first_row + top + row) * stride + index * step * itemsize
                        place = packed + (top * features + index * step * height) * packed_size + row * lanes * 4
                        if pairs:
                            store(place, load(source, FLOAT32, lanes), FLOAT32)
                        else:
                            store(place, load_half(source, storage, lanes, 0), FLOAT32)
                            store(place + height * lanes * 4, load_half(source, storage, lanes, 1), FLOAT32)

            for worker in prange(threads):
                thread = np.int64(worker)
                sums = packed + rows * (features + thread * panel * lanes) * 4
                end = (thread + 1) * panels // threads
                for panel_index in range(thread * panels // threads, end):
                    column = min(panel_index * panel, outputs - panel)  # the last panel may overlap
                    # Nothing new is prefetched during a thread's last panel, since that would waste memory bandwidth.
                    ahead = weight + column * stride + panel * stride * (panel_index + 1 < end)
                    for span in range(spans):
                        begin = span * steps // spans
                        count = (span + 1) * steps // spans - begin
                        share = panel * count * step * itemsize // groups
                        for tile in range(groups):
                            tile_top = tile * rows // groups
                            tile_height = (tile + 1) * rows // groups - tile_top
                            operands = (
                                weight + column * stride + begin * step * itemsize,
                                stride,
                                packed + (tile_top * features + begin * step * tile_height) * packed_size,
                                count,
                                sums + tile_top * panel * lanes * 4,
                                span > 0,
                                ahead,
                                share,
                                min(lead, stride) * streams,
                                bypass,
                            )
                            multiply_panel(storage, lanes, pairs, tile_height, operands)
                            ahead += share
                    for done in range(rows):
                        for part in range(0, panel, lanes):
                            values = load_sums(sums + (done * panel + part) * lanes * 4, lanes)
                            if bias:
                                values = add(values, load(bias + (column + part) * itemsize, storage, lanes))
                            store(result + ((first_row + done) * outputs + column + part) * itemsize, values, storage)
        return scratch.size  # keeps `scratch` alive: Numba cannot see it used through its address

    return compile_kernel(linear, storage, lanes, pairs)

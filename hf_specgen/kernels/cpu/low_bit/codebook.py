"""A linear layer that reads bitsandbytes' NF4 and FP4 weights in place, in float32 arithmetic.

A row's sums are taken in the same order however many rows there are.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from .. import simd
from ..host import FLOAT32, STORAGE, compile_kernel
from ..simd import load, store
from .codebook_tiles import BLOCK, PANEL, TILE_ROWS, multiply_panel

NESTED_BLOCK = 256  # with double quantisation, so many scales share a scale of their own
MOST_ROWS = 32  # in one sweep over the weights, so that the inputs stay in cache


def fits(module: Any, lanes: int) -> bool:
    """The kernel does not check its addresses, so everything about the layer is checked here."""
    if type(module).__name__ not in ("Linear4bit", "LinearNF4", "LinearFP4") or lanes == 4:
        return False
    weight, bias = module.weight, module.bias
    if (state := getattr(weight, "quant_state", None)) is None or len(state.shape) != 2:
        return False
    (outputs, features), blocks = state.shape, state.shape[0] * state.shape[1] // BLOCK
    tensors = [(state.code, torch.float32, 16), (weight, weight.dtype, outputs * features // 2 // weight.itemsize)]
    if _is_repacked(state):
        tensors.append((state.absmax, torch.bfloat16, blocks))
    elif state.nested:
        inner = state.state2
        tensors += [(state.absmax, torch.uint8, blocks), (inner.code, torch.float32, 256)]
        tensors.append((inner.absmax, torch.float32, -(-blocks // NESTED_BLOCK) * (inner.blocksize == NESTED_BLOCK)))
    else:
        tensors.append((state.absmax, torch.float32, blocks))
    return (
        state.blocksize == BLOCK
        and outputs % PANEL == features % BLOCK == 0
        and (lanes == 16 or not _is_repacked(state))
        and (bias is None or (bias.is_cpu and bias.shape == (outputs,)))
        and all(
            one.is_cpu and one.is_contiguous() and (one.dtype, one.numel()) == (dtype, size)
            for one, dtype, size in tensors
        )
    )


def _is_repacked(state: Any) -> bool:
    return getattr(state, "packing_format_for_cpu", False)


def codebook_linear(inputs: Tensor, module: Any, *, lanes: int) -> Tensor:
    """`module` must pass `fits`, and `inputs` must have its number of features."""
    state, inputs = module.weight.quant_state, inputs.contiguous()
    outputs, features = state.shape
    result, bias = inputs.new_empty((*inputs.shape[:-1], outputs)), None if module.bias is None else module.bias.float()
    nested = (state.state2.code.data_ptr(), state.state2.absmax.data_ptr()) if state.nested else (0, 0)
    build_codebook_linear(inputs.dtype, lanes, _is_repacked(state))(
        (module.weight.data_ptr(), state.code.data_ptr(), state.absmax.data_ptr(), *nested),
        float(state.offset) if state.nested else 0.0,
        inputs.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        result.data_ptr(),
        (inputs.numel() // features, outputs, features),
        torch.get_num_threads(),
    )
    return result


@cache
def build_codebook_linear(dtype: torch.dtype, lanes: int, is_repacked: bool) -> Callable[..., int]:
    storage, itemsize, repacked = int(STORAGE[dtype]), dtype.itemsize, int(is_repacked)
    step = 2 * lanes

    def codebook_linear(
        layer: tuple[int, ...], offset: float, inputs: int, bias: int, result: int, shape: tuple[int, ...], threads: int
    ) -> int:
        weights, codes, all_scales, scale_codes, outer_scales = layer
        all_rows, outputs, features = shape
        blocks, panels, size = features // BLOCK, outputs // PANEL, PANEL * features // 2
        per_thread = PANEL * (TILE_ROWS + blocks)
        scratch = np.empty(min(all_rows, MOST_ROWS) * features + threads * per_thread + 16, np.float32)
        wide = (np.int64(scratch.ctypes.data) + 63) // 64 * 64
        shift = simd.splat(np.float32(offset), 1)
        for first_row in range(0, all_rows, MOST_ROWS):
            rows = min(MOST_ROWS, all_rows - first_row)
            tiles = -(-rows // TILE_ROWS)
            for along in range(0, rows * features, step):
                values = load(inputs + (first_row * features + along) * itemsize, storage, step)
                store(wide + along * 4, values if repacked else simd.even_first(values), FLOAT32)

            for worker in prange(threads):
                thread: Any = np.int64(worker)
                sums = wide + (rows * features + thread * per_thread) * 4
                for panel in range(thread * panels // threads, (thread + 1) * panels // threads):
                    first = panel * PANEL * blocks
                    scales, scale_step = all_scales + first * 4, blocks * 4
                    if repacked:
                        scales, scale_step = all_scales + panel * PANEL * 2, outputs * 2
                    elif scale_codes:
                        scales = sums + TILE_ROWS * PANEL * 4
                        for index in range(first, first + PANEL * blocks):
                            code = load(scale_codes + simd.load_byte(all_scales + index) * 4, FLOAT32, 1)
                            outer = load(outer_scales + (index >> 8) * 4, FLOAT32, 1)  # NESTED_BLOCK is 2 ** 8
                            store(scales + (index - first) * 4, simd.fma(code, outer, shift), FLOAT32)
                    for tile in range(tiles):
                        top = tile * rows // tiles
                        height = (tile + 1) * rows // tiles - top
                        own = wide + top * features * 4
                        operands = (codes, weights + panel * size, scales, scale_step, features, own, sums, size)
                        multiply_panel(lanes, repacked, height, operands)
                        for done in range(height):
                            found = load(sums + done * PANEL * 4, FLOAT32, PANEL)
                            if bias:
                                found = simd.add(found, load(bias + panel * PANEL * 4, FLOAT32, PANEL))
                            place = result + ((first_row + top + done) * outputs + panel * PANEL) * itemsize
                            store(place, found, storage)
        return scratch.size  # keeps `scratch` alive: Numba cannot see it used through its address

    return compile_kernel(codebook_linear, storage, lanes, repacked)

"""RMS normalisation in one kernel. The usual eight PyTorch operators spend far more on overhead than on arithmetic."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import simd
from .host import STORAGE, compile_kernel

_KNOWN = {*vars(nn.Module()), "variance_epsilon", "_is_hf_initialized", "forward", "_old_forward", "_hf_hook"}


def is_plain_norm(module: Any, dtype: torch.dtype, lanes: int) -> bool:
    kind: Any = type(module)
    weight = module._parameters.get("weight")
    return (
        kind.__name__.endswith("RMSNorm")
        and kind.__module__.startswith("transformers.")
        and isinstance(vars(module).get("variance_epsilon"), float)
        and vars(module).keys() <= _KNOWN  # an unknown attribute might change what it computes
        and len(module._parameters) == 1
        and type(weight) is nn.Parameter
        and (weight.ndim, weight.dtype, weight.device.type) == (1, dtype, "cpu")
        and weight.is_contiguous()
        and len(weight) % lanes == 0
        and _takes_only_states(kind.forward)
        and _computes_the_same(kind, kind.forward, dtype, lanes)
    )


@cache
def _takes_only_states(forward: Any) -> bool:
    return len(inspect.signature(forward).parameters) == 2


@cache
def _computes_the_same(kind: Any, forward: Any, dtype: torch.dtype, lanes: int) -> bool:
    """Whether our kernel matches this class's present `forward` on random inputs.

    Every model has its own RMSNorm class, and they differ: some add one to the weight, or round at another step.
    """
    weight, *rows = torch.randn(5, 256, generator=torch.Generator().manual_seed(0), device="cpu").to(dtype)
    inputs, module = torch.stack(rows) + 1, object.__new__(kind)
    vars(module).update(vars(nn.Module()), weight=weight, variance_epsilon=0.5)
    try:
        expected = forward(module, inputs)
        close = torch.isclose(rms_norm(inputs, weight, 0.5, lanes=lanes), expected, rtol=1e-6, atol=0)
    except Exception:  # the class needs other attributes, or returns another type
        return False
    return bool(close.float().mean() > 0.98)  # summing in another order can change the rounding of a few values


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float, *, lanes: int) -> Tensor:
    """`weight` is contiguous, as long as a row, a multiple of `lanes`, and of the dtype of `inputs`."""
    inputs = inputs.contiguous()
    result, size = torch.empty_like(inputs), weight.shape[0]
    build_norm(weight.dtype, lanes)(
        inputs.data_ptr(), weight.data_ptr(), result.data_ptr(), inputs.numel() // size, size, epsilon
    )
    return result


@cache
def build_norm(dtype: torch.dtype, lanes: int) -> Callable[..., None]:
    storage, itemsize = int(STORAGE[dtype]), dtype.itemsize

    def norm(inputs: int, weight: int, result: int, rows: int, size: int, epsilon: float) -> None:
        length = size * itemsize
        for row in range(0, rows * length, length):
            squares = simd.splat(np.float32(0), lanes)
            for along in range(0, length, lanes * itemsize):
                values = simd.load(inputs + row + along, storage, lanes)
                squares = simd.fma(values, values, squares)
            factor = simd.splat(np.float32(1 / np.sqrt(simd.total(squares) / size + epsilon)), lanes)
            for along in range(0, length, lanes * itemsize):
                place = result + row + along
                # Stored and reloaded, because the model rounds to its dtype before it applies the weight.
                simd.store(place, simd.multiply(simd.load(inputs + row + along, storage, lanes), factor), storage)
                weighted = simd.multiply(simd.load(place, storage, lanes), simd.load(weight + along, storage, lanes))
                simd.store(place, weighted, storage)

    return compile_kernel(norm, storage, lanes, parallel=False)

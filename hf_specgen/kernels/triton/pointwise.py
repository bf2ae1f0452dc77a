"""Launches RMS norm, the gated activation, and rotary embeddings with the write to the KV cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...core.fixed_layout import padded
from ...core.operators import Rotation
from . import pointwise_programs as programs
from .attention import DTYPES, on_device_of

MOST_CHANNELS = 32768  # a norm holds a whole row in registers
GATED_BLOCK = 1024
# A fused multiply-add would skip a rounding that the model's own operators make.
ROTATION_OPTIONS = {"num_warps": 1, "enable_fp_fusion": False}


class NormForm(NamedTuple):
    offset: float  # added to the weight
    rounds: bool  # whether the normalised row is rounded before it meets the weight


NORM_FORMS = (NormForm(0.0, True), NormForm(0.0, False), NormForm(1.0, False))  # as in Llama, OLMo and Gemma


def norm_fits(inputs: Tensor, weight: Tensor) -> bool:
    """The kernels do not check their addresses, so everything about their tensors is checked beforehand."""
    return (
        _alike(inputs, weight)
        and inputs.shape[-1:] == weight.shape
        and len(weight) <= MOST_CHANNELS
        and weight.is_contiguous()
    )


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float, form: NormForm) -> Tensor:
    inputs, size = inputs.contiguous(), len(weight)
    result, warps = torch.empty_like(inputs), min(max(padded(size) // 512, 1), 16)
    with on_device_of(inputs):
        programs.rms_norm[(inputs.numel() // size,)](
            inputs, weight, result, float(epsilon), size, padded(size), *form, num_warps=warps
        )
    return result


def gated_fits(gate: Tensor, up: Tensor) -> bool:
    return _alike(gate, up) and gate.shape == up.shape and gate.is_contiguous() and up.is_contiguous()


def gated(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    result, count = torch.empty_like(gate), gate.numel()
    with on_device_of(gate):
        programs.gated[(-(-count // GATED_BLOCK),)](gate, up, result, count, GATED_BLOCK, gelu)
    return result


def rotation_fits(rotation: Rotation) -> bool:
    query, key, cos, sin = rotation
    return (
        _alike(*rotation)
        and query.ndim == key.ndim == cos.ndim + 1 == 4
        and len(query) == len(key) == len(cos) == 1
        and query.shape[2:] == key.shape[2:]
        and query.stride(3) == key.stride(3) == 1
        and cos.shape == sin.shape
        and cos.shape[1] == query.shape[2]
        and cos.shape[2] in range(2, query.shape[3] + 1, 2)
    )


def rotate_and_store(
    rotation: Rotation, value: Tensor, new_query: Tensor, pool: tuple[Tensor, Tensor], slots: Tensor
) -> None:
    """`rotation` passes `rotation_fits`. `new_query` is contiguous, and has the shape of its query."""
    (query, key, cos, sin), (keys, values) = rotation, pool
    (_, heads, tokens, size), key_heads = query.shape, key.shape[1]
    if not (
        _alike(key, value, keys, values)
        and (value.shape, slots.shape, slots.device) == (key.shape, (tokens,), key.device)
        and keys.shape == values.shape == (1, key_heads, keys.shape[2], size)
        and all(one.is_contiguous() for one in (keys, values, slots, new_query))
    ):
        raise RuntimeError("The model's keys, values and cache do not fit each other.")
    value = value if value.stride(3) == 1 else value.contiguous()
    with on_device_of(query):
        programs.rotate_and_store[tokens, heads + key_heads](
            *(query, key, value, cos.contiguous(), sin.contiguous(), slots, new_query, keys, values),
            *(stride for one in (query, key, value) for stride in one.stride()[1:3]),
            *(tokens * size, keys.shape[2] * size, heads, size, cos.shape[2], padded(size)),
            **ROTATION_OPTIONS,
        )


def _alike(first: Tensor, *others: Tensor) -> bool:
    """A subclass of tensors, such as a quantised or a sharded one, has arithmetic of its own."""
    return (
        first.dtype in DTYPES
        and all(
            type(one) in (Tensor, torch.nn.Parameter) and (one.dtype, one.device) == (first.dtype, first.device)
            for one in (first, *others)
        )
        and first.numel() > 0
    )

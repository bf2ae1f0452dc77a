"""Faster replacements for a model's operators."""

import logging
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch

from ..core.operators import Operators
from .low_bit import Backend, BitsAndBytesLinear, PackedLinear

logger = logging.getLogger(__name__)


def operators_for(model: Any, device: torch.device, prepack: bool, graphs: bool) -> Operators | None:
    """Numba and Triton are slow to import, so only the one that is needed is."""
    try:
        if device.type == "cpu":
            from .cpu.operators import CpuOperators

            return CpuOperators.for_model(model, model.dtype, prepack)
        if device.type == "cuda" and find_spec("triton"):
            from .triton.operators import TritonOperators

            return TritonOperators(graphs)
    except Exception as error:  # no Numba for this NumPy, no executable memory, ...
        logger.warning("Our kernels are not available, so the model's own operators run: %s", error)
    return None


@cache
def low_bit_backend(device: torch.device, dtype: torch.dtype, bits: int, kernels: bool) -> Backend:
    if device.type != "cpu":
        if find_spec("bitsandbytes") is None:
            raise ValueError("On a GPU, the source 'self' needs bitsandbytes: install the `bnb` extra.")
        return BitsAndBytesLinear
    try:
        if kernels:
            from .cpu.low_bit.layer import fastest_backend

            return fastest_backend(dtype, bits)
    except Exception as error:
        logger.warning("Our low-bit kernels are not available, so PyTorch's run: %s", error)
    return PackedLinear

"""Cheaper arithmetic where training does not need float32's."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

import torch
from torch import nn

Result = TypeVar("Result")


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cpu":
        from ..kernels.cpu.host import has_bfloat16_dot

        return has_bfloat16_dot()
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def mixed_precision(device: torch.device) -> AbstractContextManager[object]:
    """Matrix products run in bfloat16 where that is fast. The trained weights stay in float32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bfloat16(device))


def with_16_bit_weights(module: nn.Module, work: Callable[[], Result]) -> Result:
    """Runs `work` while the module's weights are cast to bfloat16, where that is fast. Gradients reach the originals.

    Under autocast alone, norms and residuals would stay in float32, and every product would convert its input.
    """
    if not has_fast_bfloat16(next(module.parameters()).device):
        return work()
    holder = nn.ModuleList([module])
    vars(holder)["forward"] = work
    return torch.func.functional_call(holder, {name: one.bfloat16() for name, one in holder.named_parameters()})


@contextmanager
def fast_matmuls() -> Iterator[None]:
    """Lets the CPU round the inputs of float32 matrix products to bfloat16.

    This also makes PyTorch use oneDNN, which is twice as fast on recent AMD processors.
    """
    backend = getattr(torch.backends.mkldnn, "matmul", None)  # since torch 2.9
    if backend is None:
        yield
        return
    before, backend.fp32_precision = backend.fp32_precision, "bf16"
    try:
        yield
    finally:
        backend.fp32_precision = before

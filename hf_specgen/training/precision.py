"""Cheaper arithmetic where training does not need float32's."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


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

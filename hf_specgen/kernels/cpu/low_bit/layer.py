"""A low-bit linear layer on our kernel, and the autotuning that sets it against PyTorch's operators."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from ....utils import disk_cache
from ...low_bit import Backend, Channels, LowBitLinear, PackedLinear
from .. import host
from ..autotune import MARGIN
from .format import PANEL
from .linear import build_low_bit_linear
from .quantise import quantise

TUNED_SHAPE = (2048, 2048)


class KernelLinear(LowBitLinear):
    def __init__(
        self, weight: Tensor, bias: Tensor | None, channels: Channels, bits: int, *, lanes: int, has_dot: bool
    ) -> None:
        self._variant = lanes, bits, has_dot
        super().__init__(weight, bias, channels, bits)

    def _quantise(self, weight: Tensor, channels: Channels) -> None:
        scales = channels.scales
        with host.kernel_threads():
            self._levels, row_scales = quantise(weight, scales, (channels.deviations / scales) ** 2, self.bits)
        self._per_output = torch.stack([row_scales, functional.pad(self._bias, (0, -self.outputs % PANEL))])

    def on_addresses(self) -> Callable[[int, int, int, int, int], int]:
        """The kernel, which still takes the inputs, the result, their rows, whether to add, and the threads."""
        addresses = (one.data_ptr() for one in (self._levels, self._per_output, self._channels))
        kernel = build_low_bit_linear(self.dtype, *self._variant)
        return partial(kernel, *addresses, self._per_output.shape[1], self.features)

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.shape[-1] != self.features or not inputs.is_cpu:  # the kernel does not check its addresses
            raise ValueError(f"This layer takes {self.features} features on the CPU.")
        own = inputs.to(self.dtype).contiguous()
        result = own.new_empty((*own.shape[:-1], self._per_output.shape[1]))
        rows = own.numel() // self.features
        self.on_addresses()(own.data_ptr(), result.data_ptr(), rows, 0, torch.get_num_threads())
        return result[..., : self.outputs].to(inputs.dtype)


def backends(lanes: int) -> dict[str, Backend]:
    found: dict[str, Backend] = {"kernel": partial(KernelLinear, lanes=lanes, has_dot=False), "pytorch": PackedLinear}
    if host.has_byte_dot(lanes):
        found["dot"] = partial(KernelLinear, lanes=lanes, has_dot=True)
    return found


def fastest_backend(dtype: torch.dtype, bits: int) -> Backend:
    if (lanes := host.vector_lanes()) is None or dtype not in host.STORAGE:
        return PackedLinear
    available = backends(lanes)
    key = [str(dtype), lanes, bits, sorted(available), host.source_digest()]
    return available[
        disk_cache.remembered("low-bit", key, lambda: _fastest(available, dtype, bits), available.__contains__)
    ]


def _fastest(available: dict[str, Backend], dtype: torch.dtype, bits: int) -> str:
    """Of those that give the right result. The weights stay in the CPU's caches, so this compares their arithmetic."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(TUNED_SHAPE, generator=generator, device="cpu").to(dtype)
    inputs, seconds = torch.randn((4, TUNED_SHAPE[1]), generator=generator, device="cpu").to(dtype), {}
    expected = inputs.float() @ weight.float().T
    with host.kernel_threads():
        for name, backend in available.items():
            try:
                layer = backend(weight, None, Channels.unknown(TUNED_SHAPE[1]), bits)
                is_right = (layer(inputs) - expected).norm() < 0.15 * expected.norm()
            except (RuntimeError, AttributeError):  # PyTorch's operators are private
                continue
            if is_right:
                seconds[name] = _seconds(layer, (inputs[:1], inputs)) * (MARGIN if name == "pytorch" else 1)
    return min(seconds, key=seconds.__getitem__)


def _seconds(layer: LowBitLinear, inputs: Sequence[Tensor]) -> float:
    best = [float("inf")] * len(inputs)
    for _, (index, own) in product(range(15), enumerate(inputs)):
        start = time.perf_counter()
        layer(own)
        best[index] = min(best[index], time.perf_counter() - start)
    return sum(best)

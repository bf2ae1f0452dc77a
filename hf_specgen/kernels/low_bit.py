"""Low-bit copies of linear layers, on our kernel, PyTorch's or bitsandbytes'. Their results are only for drafts."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 32  # inputs that share a scale
SMOOTHING = 0.4  # the power of a channel's spread by which its weights are scaled


class Channels(NamedTuple):
    """How a layer's inputs vary. Weights that meet large inputs are scaled up, so that they are rounded more finely."""

    means: Tensor
    deviations: Tensor

    @classmethod
    def unknown(cls, count: int) -> "Channels":
        return cls(torch.zeros(count), torch.ones(count))

    @property
    def scales(self) -> Tensor:
        """As in AWQ (arXiv 2306.00978)."""
        return (self.deviations / self.deviations.median()) ** SMOOTHING


class LowBitLinear(ABC):
    """It multiplies only the inputs' distance from their mean. The mean's own product is exact, and joins the bias."""

    def __init__(self, weight: Tensor, bias: Tensor | None, channels: Channels, bits: int) -> None:
        self.bits, (self.outputs, self.features), self.dtype = bits, weight.shape, weight.dtype
        channels = Channels(channels.means.to(weight).float(), channels.deviations.to(weight.device).float())
        self._channels = torch.stack([channels.means, 1 / channels.scales])
        self._bias = functional.linear(channels.means.to(weight), weight, bias).float()
        self._quantise(weight, channels)

    @property
    def nbytes(self) -> int:
        return sum(one.nbytes for one in vars(self).values() if isinstance(one, Tensor))

    @abstractmethod
    def __call__(self, inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def _quantise(self, weight: Tensor, channels: Channels) -> None: ...


Backend = Callable[[Tensor, Tensor | None, Channels, int], LowBitLinear]


class LibraryLinear(LowBitLinear):
    """Another library multiplies, so the inputs are centred and the bias is added here."""

    def __call__(self, inputs: Tensor) -> Tensor:
        centred = ((inputs - self._channels[0]) * self._channels[1]).reshape(-1, self.features)
        return (self._multiply(centred) + self._bias).to(inputs.dtype).reshape(*inputs.shape[:-1], self.outputs)

    @abstractmethod
    def _multiply(self, inputs: Tensor) -> Tensor:
        """Of [rows, features]."""


class PackedLinear(LibraryLinear):
    """On PyTorch's packed CPU operators, which are also the ones that torchao calls."""

    def _quantise(self, weight: Tensor, channels: Channels) -> None:
        scaled = functional.pad(weight.float() * channels.scales, (0, 0, 0, -len(weight) % 16))
        if self.bits == 8:
            self._steps = (scaled.abs().amax(dim=1).clamp(min=1e-30) / 127).bfloat16()
            self._levels = (scaled / self._steps[:, None]).round().clamp(-127, 127).to(torch.int8)
            return
        groups = scaled.unflatten(1, (-1, GROUP))
        low, high = groups.aminmax(dim=2, keepdim=True)
        steps = ((high - low) / 15).clamp(min=1e-30)
        levels = ((groups - low) / steps).round().int().flatten(1)
        self._levels = torch.ops.aten._convert_weight_to_int4pack_for_cpu(levels, 1)
        self._steps = torch.cat([steps, low + 8 * steps], dim=2).transpose(0, 1).bfloat16().contiguous()

    def _multiply(self, inputs: Tensor) -> Tensor:
        if self.bits == 8:
            found = torch.ops.aten._weight_int8pack_mm(inputs.bfloat16(), self._levels, self._steps)
        else:
            found = torch.ops.aten._weight_int4pack_mm_for_cpu(inputs.bfloat16(), self._levels, GROUP, self._steps)
        return found[:, : self.outputs]


class BitsAndBytesLinear(LibraryLinear):
    """For GPUs: NF4, or 8-bit rows."""

    def _quantise(self, weight: Tensor, channels: Channels) -> None:
        import bitsandbytes.functional as bnb

        scaled = weight * channels.scales.to(weight)
        if self.bits == 8:
            self._levels, self._steps, _ = bnb.int8_vectorwise_quant(scaled.half())
        else:
            self._levels, self._state = bnb.quantize_4bit(scaled, quant_type="nf4")
            self._steps = self._state.absmax  # so that `nbytes` counts it

    def _multiply(self, inputs: Tensor) -> Tensor:
        import bitsandbytes

        if self.bits == 4:
            return bitsandbytes.matmul_4bit(inputs.to(self.dtype), self._levels.t(), self._state)
        levels, steps, _ = bitsandbytes.functional.int8_vectorwise_quant(inputs.half())
        return torch.ops.bitsandbytes.int8_scaled_mm(levels, self._levels, steps, self._steps, dtype=torch.float16)

"""Finds the operators that a CUDA graph cannot hold, in an eager run, where an error does no harm."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_)


class NeedsHost(RuntimeError):
    """A graph would fail to record this, or would freeze a value that may change."""


class DeviceOnly(TorchDispatchMode):
    """Raises `NeedsHost` at an operator that makes the host wait, or that works on the host's memory."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _waits(operator, args, kwargs):
            raise NeedsHost(f"`{operator}` reads values on the host")
        if self._leaves_device(operator, args, kwargs):
            raise NeedsHost(f"`{operator}` uses a tensor that is not on {self._device}")
        return operator(*args, **kwargs)

    def _leaves_device(self, operator: Any, args: Any, kwargs: Any) -> bool:
        """A tensor without axes may stay on the host, where it acts as a constant."""
        if operator is aten.lift_fresh.default:  # `torch.tensor(...)`
            return args[0].ndim > 0 or not args[0].is_cpu
        if operator is aten._to_copy.default and kwargs.get("device", args[0].device).type != args[0].device.type:
            return True
        tensors = (one for one in tree_leaves((args, kwargs)) if isinstance(one, Tensor))
        return any(one.ndim and one.numel() and one.device != self._device for one in tensors)


def _waits(operator: Any, args: Any, kwargs: Any) -> bool:
    if operator.overloadpacket in _INDEXING:  # only a mask has to be counted, and not even that to fill in a constant
        has_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
        return has_mask and (operator.overloadpacket is aten.index or args[2].ndim > 0)
    if operator.overloadpacket is aten._grouped_mm and args[0].is_cuda:  # its fallback reads the groups' sizes
        return args[0].dtype != torch.bfloat16 or torch.cuda.get_device_capability(args[0].device)[0] not in (9, 10)
    has_unknown_shape = torch.Tag.dynamic_output_shape in operator.tags and kwargs.get("output_size") is None
    return has_unknown_shape or torch.Tag.data_dependent_output in operator.tags

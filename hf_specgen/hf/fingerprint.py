"""All that a CUDA graph freezes of some modules: the addresses of their tensors, and the values of their settings."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn

from .model_code import PLAIN_VALUES

# Of the last two, one is Transformers' note about its hooks, and the other is unread when positions are given.
_IGNORED = {*vars(nn.Module()), "_output_capturing_hooks_installed", "rope_deltas"} - {"training"}


def fingerprint(root: nn.Module) -> int:
    """It also covers private settings, such as which of PEFT's adapters is active, and at what scale."""
    found: list[Any] = []
    for module in root.modules():
        state = vars(module)
        found += [frozen(one) for name, one in state.items() if name not in _IGNORED and not callable(one)]
        found += [type(module), *map(frozen, state["_parameters"].values()), *map(frozen, state["_buffers"].values())]
    return hash(tuple(filter(None, found)))


def frozen(value: Any) -> Hashable:
    if isinstance(value, PLAIN_VALUES):
        return (repr(value),)  # -1 and -2 have the same hash
    if isinstance(value, Tensor):
        if hasattr(value, "__tensor_flatten__"):  # a quantised tensor keeps its data in others
            return tuple(frozen(getattr(value, name)) for name in value.__tensor_flatten__()[0])
        return value.data_ptr(), value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple | set | dict):
        return tuple(map(frozen, value.items() if isinstance(value, dict) else value))
    return None

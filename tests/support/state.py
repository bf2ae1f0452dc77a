"""All that a model's modules hold, in a form that can be compared between two copies of the model."""

import torch
from torch import Tensor, nn

# PyTorch's own tables, and Transformers' note that it has added its hooks for hidden states.
_INTERNAL = {*vars(nn.Module()), "_output_capturing_hooks_installed"} - {"training"}


def state_of(model):
    return {
        f"{path}.{name}": _frozen(value)
        for path, module in model.named_modules()
        for name, value in {**vars(module), **module._buffers, **module._parameters}.items()
        if name not in _INTERNAL
    }


def _frozen(value):
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return [(name, _frozen(one)) for name, one in value.items()]
    if isinstance(value, list | tuple):
        return [_frozen(one) for one in value]
    if hasattr(value, "to_dict"):
        return repr(value.to_dict())
    return value if isinstance(value, bool | int | float | str | None) else type(value).__name__


def differences(found, expected):
    """The names whose values differ between two states."""
    return sorted(name for name in {*found, *expected} if not _same(found.get(name, ...), expected.get(name, ...)))


def _same(one, other):
    if type(one) is not type(other):
        return False
    if isinstance(one, Tensor):
        return one.shape == other.shape and torch.allclose(one, other, atol=1e-3, rtol=1e-3, equal_nan=True)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return one == other

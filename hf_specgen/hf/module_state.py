"""What modules store on themselves as they run, such as the frequencies of dynamic RoPE."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from .model_code import QUANTISERS

_ABSENT = object()
# Wrappers of ours, and Transformers' note that it has added hooks to this very copy.
_NOT_STATE = frozenset({"forward", "_output_capturing_hooks_installed"})


class ModuleState:
    """A module's attributes, buffers and children at one moment."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._before = module, [dict(table) for table in _tables(module)]

    def copy_changes_to(self, other: nn.Module, translate: Callable[[Any], Any]) -> None:
        for which, name in self._changes():
            _put(_tables(other)[which], name, translate(_tables(self._module)[which].get(name, _ABSENT)))

    def restore(self) -> None:
        for which, name in self._changes():
            _put(_tables(self._module)[which], name, self._before[which].get(name, _ABSENT))

    def _changes(self) -> list[tuple[int, str]]:
        return [
            (which, name)
            for which, (now, before) in enumerate(zip(_tables(self._module), self._before, strict=True))
            for name in (now.keys() | before.keys()) - _NOT_STATE
            if now.get(name, _ABSENT) is not before.get(name, _ABSENT)
        ]


@contextmanager
def restored(modules: Iterable[nn.Module]) -> Iterator[None]:
    states = [ModuleState(module) for module in modules if not prepares_its_weights(module)]
    try:
        yield
    finally:
        for state in states:
            state.restore()


def prepares_its_weights(module: nn.Module) -> bool:
    """A quantised layer may repack its weights in its first pass. Its own note of that must stay with them."""
    return not module._modules and type(module).__module__.partition(".")[0] in QUANTISERS


def _tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return vars(module), module._buffers, module._modules


def _put(table: dict[str, Any], name: str, value: Any) -> None:
    if value is _ABSENT:
        table.pop(name, None)
    else:
        table[name] = value

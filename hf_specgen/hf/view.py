"""A private copy of a model's module tree that shares its weights.

Operators are swapped there, so the model itself is never touched: not during a call, not after an
exception, and not for other threads. A view is made for each call, so it follows `.to()` and adapters.
"""

import copy
import dis
import inspect
from collections.abc import Callable
from functools import cache, partial, update_wrapper
from types import MethodType
from typing import Any

from torch import Tensor, nn

from ..core.operators import Operators
from .config import shallow_copy, with_attention_backend
from .hooks import is_users, only_counts
from .int8 import int8_forward
from .model_code import LIBRARIES, behind_trl
from .module_state import ModuleState, prepares_its_weights
from .placement import is_dispatched


class RealPasses:
    """Marks the views that run real text. Hooks that count passes fire in them, and what they store is kept."""

    def __init__(self) -> None:
        self.originals: dict[nn.Module, nn.Module] = {}  # by their copies
        self.states: dict[nn.Module, ModuleState] = {}  # of the copies, as they were made

    def store_on_model(self) -> None:
        """Give the model's own modules all that their copies have stored on themselves."""
        for twin, state in reversed(self.states.items()):  # a view for the prefill is made last, but runs first
            state.copy_changes_to(self.originals[twin], self._without_copies)

    def _without_copies(self, value: Any) -> Any:
        """A pass may build a new module out of old ones, as BigBird does to change its attention."""
        if isinstance(value, nn.Module):
            if value in self.originals:
                return self.originals[value]
            value._modules.update({name: self._without_copies(child) for name, child in value._modules.items()})
        return value


def can_be_viewed(model: nn.Module) -> bool:
    """A `forward` set on an instance (as by `torch.compile`) is bound to the original modules."""
    return not any(_is_bound(module) and module._modules for module in model.modules())


def make_view(
    model: nn.Module, operators: Operators | None = None, real: RealPasses | None = None, attention: str | None = None
) -> Any:
    """Without `real`, the view is for made-up tokens, and leaves no trace on the model.

    `attention` names a function that every attention layer must use, in place of any that `operators` offer.
    """
    copies: dict[int, nn.Module] = {}
    configs: dict[int, Any] = {}

    def hooks_from(table: Any) -> Any:
        kept = type(table)()
        for key, hook in table.items():
            if not is_users(hook) or (real is not None and only_counts(hook)):
                kept[key] = hook
        return kept

    def backend_for(module: nn.Module, config: Any) -> str | None:
        names = _names_in(type(module).forward)
        if "ALL_ATTENTION_FUNCTIONS" not in names:
            return None
        if attention is not None:
            return attention
        # A layer that reads the backend's name more than once may also branch on it, so it keeps that name.
        return operators.attention_name(config) if operators and names.count("_attn_implementation") == 1 else None

    def view(module: Any) -> Any:
        if module is None:
            return None
        if id(module) in copies:
            return copies[id(module)]
        twin = copies[id(module)] = shallow_copy(module)
        state = vars(twin)
        state.update(
            _buffers=dict(module._buffers),
            _modules={name: view(child) for name, child in module._modules.items()},
            _forward_pre_hooks=hooks_from(module._forward_pre_hooks),
            _forward_hooks=hooks_from(module._forward_hooks),
        )
        if real is not None:
            real.originals[twin] = module
        if _is_bound(module):
            return twin
        if _is_only_trls(module):
            del state["forward"]
        forward = operators and (operators.forward_for(module) or operators.forward_over(module, state["_modules"]))
        if prepares_its_weights(module):
            state["forward"] = forward or int8_forward(module) or module.forward
            return twin
        if is_dispatched(module):
            state["forward"] = update_wrapper(partial(module.forward.func, twin), module._old_forward)
            state["_old_forward"] = forward or MethodType(type(module).forward, twin)
        elif forward:
            state["forward"] = forward
        if (config := state.get("config")) is not None and (name := backend_for(module, config)):
            if id(config) not in configs:
                configs[id(config)] = with_attention_backend(config, name)
            state["config"] = configs[id(config)]
        if real is None:
            _unshare(twin)
        elif not forward:  # our operators store nothing
            real.states[twin] = ModuleState(twin)
        return twin

    return view(model)


def _unshare(twin: Any) -> None:
    """A module of a model's own code may also change its lists and buffers in place."""
    if type(twin).__module__.partition(".")[0] not in LIBRARIES:
        state = vars(twin)
        state.update({name: copy.copy(one) for name, one in state.items() if type(one) in (list, dict, set)})
        twin._buffers.update({name: one.clone() for name, one in twin._buffers.items() if isinstance(one, Tensor)})


def _is_bound(module: nn.Module) -> bool:
    state = vars(module)
    is_wrapped = "forward" in state and not (is_dispatched(module) or _is_only_trls(module))
    return is_wrapped or state.get("_compiled_call_impl") is not None


def _is_only_trls(module: nn.Module) -> bool:
    inner = behind_trl(getattr(vars(module).get("forward"), "__func__", None))
    return inner is not None and getattr(inner, "__func__", None) is type(module).forward


@cache
def _names_in(forward: Callable[..., Any]) -> list[Any]:
    """The names and constants that this function's code uses, once for each use."""
    forward = inspect.unwrap(forward)
    return [step.argval for step in dis.get_instructions(forward)] if inspect.isfunction(forward) else []

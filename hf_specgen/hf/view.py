"""A private copy of a model's module tree that shares its weights.

Operators are swapped there, so the model itself is never touched: not during a call, not after an
exception, and not for other threads. A view is made for each call, so it follows `.to()` and adapters.
"""

import dis
import inspect
from collections.abc import Callable
from functools import cache, partial, update_wrapper
from types import MethodType
from typing import Any

from torch import nn

from ..core.operators import Operators
from .config import shallow_copy, with_attention_backend
from .hooks import HookWatch, is_users
from .placement import is_dispatched


def can_be_viewed(model: nn.Module) -> bool:
    """A `forward` set on an instance (as by `torch.compile`) is bound to the original modules."""
    return not any(_is_bound(module) and module._modules for module in model.modules())


def make_view(
    model: nn.Module, operators: Operators | None, watch: HookWatch | None, attention: str | None = None
) -> Any:
    """Without a `watch`, the view is for made-up tokens, and users' hooks are left out.

    `attention` names a function that every attention layer must use, in place of any that `operators` offer.
    """
    copies: dict[int, nn.Module] = {}
    configs: dict[int, Any] = {}

    def hooks_for(module: nn.Module, table: Any, before_forward: bool) -> Any:
        own = type(table)()
        for key, hook in table.items():
            if not is_users(hook):
                own[key] = hook
            elif watch is not None:
                own[key] = watch.wrap(hook, module, before_forward, inner=module is not model)
        return own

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
            _modules={name: view(child) for name, child in module._modules.items()},
            _forward_pre_hooks=hooks_for(module, module._forward_pre_hooks, before_forward=True),
            _forward_hooks=hooks_for(module, module._forward_hooks, before_forward=False),
        )
        if _is_bound(module) or _keeps_state(module):
            state["forward"] = module.forward
            return twin
        forward = operators.forward_for(module) if operators else None
        if is_dispatched(module):
            state["forward"] = update_wrapper(partial(module.forward.func, twin), module._old_forward)
            state["_old_forward"] = forward or MethodType(type(module).forward, twin)
        elif forward:
            state["forward"] = forward
        if (config := state.get("config")) is not None and (name := backend_for(module, config)):
            if id(config) not in configs:
                configs[id(config)] = with_attention_backend(config, name)
            state["config"] = configs[id(config)]
        return twin

    return view(model)


def _is_bound(module: nn.Module) -> bool:
    state = vars(module)
    return ("forward" in state and not is_dispatched(module)) or state.get("_compiled_call_impl") is not None


def _keeps_state(module: nn.Module) -> bool:
    """Whether a leaf may change itself as it runs, like dynamic RoPE or a quantised layer. If so, no copy runs."""
    is_foreign = not type(module).__module__.startswith(("torch.", "transformers."))
    return not module._modules and (is_foreign or not module._parameters)


@cache
def _names_in(forward: Callable[..., Any]) -> list[Any]:
    """The names and constants that this function's code uses, once for each use."""
    forward = inspect.unwrap(forward)
    return [step.argval for step in dis.get_instructions(forward)] if inspect.isfunction(forward) else []

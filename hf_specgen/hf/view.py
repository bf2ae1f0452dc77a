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
from .config import with_attention_backend
from .hooks import HookWatch, is_users
from .placement import is_dispatched


def can_be_viewed(model: nn.Module) -> bool:
    """A `forward` set on an instance (as by `torch.compile`) is bound to the original modules."""
    return not any(_is_bound(module) and module._modules for module in model.modules())


def make_view(model: nn.Module, operators: Operators | None, watch: HookWatch | None) -> Any:
    """Without a `watch`, the view is for made-up tokens, and users' hooks are left out."""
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

    def view(module: Any) -> Any:
        if module is None:
            return None
        if id(module) in copies:
            return copies[id(module)]
        twin = copies[id(module)] = object.__new__(type(module))
        state = vars(twin)
        state.update(
            vars(module),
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
        if (
            operators is not None
            and _only_looks_up_backend(type(module).forward)
            and (config := state.get("config"))
            and (name := operators.attention_name(config))
        ):
            if id(config) not in configs:
                configs[id(config)] = with_attention_backend(config, name)
            state["config"] = configs[id(config)]
        return twin

    return view(model)


def _is_bound(module: nn.Module) -> bool:
    state = vars(module)
    return ("forward" in state and not is_dispatched(module)) or state.get("_compiled_call_impl") is not None


def _keeps_state(module: nn.Module) -> bool:
    """Whether a leaf may change itself as it runs, as dynamic RoPE and quantised layers do. Then the original runs."""
    is_foreign = not type(module).__module__.startswith(("torch.", "transformers."))
    return not module._modules and (is_foreign or not module._parameters)


@cache
def _only_looks_up_backend(forward: Callable[..., Any]) -> bool:
    """Whether this attention layer uses the backend's name to fetch it, and for nothing else."""
    forward = inspect.unwrap(forward)
    names = [step.argval for step in dis.get_instructions(forward)] if inspect.isfunction(forward) else []
    return "ALL_ATTENTION_FUNCTIONS" in names and names.count("_attn_implementation") == 1

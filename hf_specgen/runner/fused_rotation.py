"""Lets one kernel apply rotary embeddings and write to the KV cache, inside a model's own attention code.

In the view, an attention layer runs its class's own bytecode, in which the name `apply_rotary_pos_emb` means
`FlatAttention.rotate_later`. The model's file is not touched.
"""

import dis
import inspect
import weakref
from collections.abc import Callable
from functools import cache, partial
from types import CodeType, FunctionType
from typing import Any

from .flat_attention import FlatAttention

ROTATE = "apply_rotary_pos_emb"


def defer_rotations(view: Any) -> None:
    for module in view.modules():
        forward = inspect.unwrap(type(module).forward, stop=lambda one: not _can_be_skipped(one))
        if "forward" not in vars(module) and inspect.isfunction(forward) and _stores_at_once(forward.__code__):
            vars(module)["forward"] = partial(_call, _with_deferred_rotation(forward), weakref.ref(module))


def _can_be_skipped(wrapper: Any) -> bool:
    """These rename deprecated arguments, which a model's own layers do not use, or pick a Hub kernel for rotating."""
    origin = getattr(wrapper, "__globals__", {}).get("__name__", "")
    return origin == "transformers.utils.deprecation" or origin.startswith("kernels.")


@cache
def _stores_at_once(code: CodeType) -> bool:
    """Whether it rotates once, and computes nothing else before it hands the result to the cache."""
    if ROTATE not in code.co_names:
        return False
    steps = list(dis.get_instructions(code))
    names = [step.argval for step in steps]
    if names.count(ROTATE) != 1 or "update" not in names[names.index(ROTATE) :]:
        return False
    between = [step.opname for step in steps[names.index(ROTATE) : names.index("update", names.index(ROTATE))]]
    return sum(name.startswith(("CALL", "BINARY", "UNARY", "STORE_ATTR", "STORE_SUBSCR")) for name in between) == 1


def _with_deferred_rotation(forward: FunctionType) -> FunctionType:
    names = forward.__globals__ | {ROTATE: partial(FlatAttention.rotate_later, forward.__globals__[ROTATE])}
    twin = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
    twin.__kwdefaults__ = forward.__kwdefaults__
    return twin


def _call(forward: Callable[..., Any], module: weakref.ref[Any], *args: Any, **kwargs: Any) -> Any:
    """A bound method would make a reference cycle, which would keep the weights alive after their model."""
    return forward(module(), *args, **kwargs)

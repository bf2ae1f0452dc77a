"""Runs a module's own bytecode with some global names bound to our functions. The model's file is not touched."""

import inspect
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType
from typing import Any


def bare_forward(module: Any, *skipped: str) -> FunctionType | None:
    """The `forward` of its class, without the decorators that make no difference, or that these modules define."""

    def matters(wrapper: Any) -> bool:
        # These rename deprecated arguments, which a model's own layers do not use, or pick a Hub kernel.
        origin = getattr(wrapper, "__globals__", {}).get("__name__", "")
        return not (origin in ("transformers.utils.deprecation", *skipped) or origin.startswith("kernels."))

    forward = inspect.unwrap(type(module).forward, stop=matters)
    return forward if inspect.isfunction(forward) else None


def rebound(forward: FunctionType, names: Mapping[str, Any]) -> FunctionType:
    scope = {**forward.__globals__, **names}
    twin = FunctionType(forward.__code__, scope, forward.__name__, forward.__defaults__, forward.__closure__)
    twin.__kwdefaults__ = forward.__kwdefaults__
    return twin


def weakly_bound(function: Callable[..., Any], module: Any) -> Callable[..., Any]:
    """A bound method would make a reference cycle, which would keep the weights alive after their model."""
    return partial(_call, function, weakref.ref(module))


def _call(function: Callable[..., Any], module: weakref.ref[Any], *args: Any, **kwargs: Any) -> Any:
    return function(module(), *args, **kwargs)

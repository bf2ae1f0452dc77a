"""Where a model runs, and what PEFT, accelerate and `torch.compile` have done to it."""

from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin


def unwrapped(model: Any) -> Any:
    """The model inside any PEFT or `torch.compile` wrapper."""
    model = getattr(model, "_orig_mod", model)
    return (
        model.get_base_model() if not isinstance(model, GenerationMixin) and hasattr(model, "get_base_model") else model
    )


def generating_model(model: Any) -> Any:
    """The model whose `generate` will run."""
    model = unwrapped(model)
    if not isinstance(model, GenerationMixin):
        return None
    if all(weight.is_meta for weight in model.parameters()) and not any(map(is_dispatched, model.modules())):
        raise ValueError(f"This {type(model).__name__} is on the meta device: load its weights first.")
    return model


def checked_model(model: Any) -> Any:
    if (found := generating_model(model)) is None:
        given = repr(model) if isinstance(model, str | None) else f"a {type(model).__name__}"
        raise TypeError(f"`model` must be able to generate, as one from `AutoModelForCausalLM` is, not {given}.")
    return found


def input_device(model: Any) -> torch.device:
    """The device for the input ids.

    `model.device` will not do, since it is "meta" if the first weights are offloaded.
    """
    if (device := model.device).type != "meta":
        return device
    places = (getattr(getattr(module, "_hf_hook", None), "execution_device", None) for module in model.modules())
    return torch.device(next((place for place in places if place is not None), "cpu"))


def is_dispatched(module: nn.Module) -> bool:
    """Whether accelerate's hook, which fetches weights or moves inputs, is the only wrapper around `forward`."""
    state = vars(module)
    forward, inner = state.get("forward"), state.get("_old_forward")
    return (
        isinstance(forward, partial)
        and forward.func.__module__ == "accelerate.hooks"
        and getattr(inner, "__func__", None) is type(module).forward
    )


def is_compiled(model: nn.Module) -> bool:
    states = (vars(module) for module in model.modules())
    return any(
        state.get("_compiled_call_impl") is not None or hasattr(state.get("forward"), "_torchdynamo_orig_callable")
        for state in states
    )


def is_rounded(model: Any) -> bool:
    """Whether it computes with less than float32's precision."""
    device = input_device(model).type
    return (
        torch.finfo(model.dtype).bits < 32
        or getattr(model, "is_quantized", False)
        or torch.is_autocast_enabled(device)
        or hasattr(model, "_original_forward")  # accelerate has wrapped its `forward` in autocast
        or (device == "cuda" and torch.backends.cuda.matmul.allow_tf32)
    )

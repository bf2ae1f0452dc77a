"""Finds a model's linear layers, and copies its module tree with other functions in their place."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...hf.config import shallow_copy
from ...hf.placement import is_dispatched
from ...kernels.low_bit import GROUP

LEAST_OUTPUTS = 16


def linear_layers(model: Any) -> dict[str, Any]:
    """Those that decoding runs and that can be quantised, by their path. Adapters stay as they are."""
    parts = [model.get_decoder(), model.get_output_embeddings()]
    decoding = {id(module) for part in parts if part is not None for module in part.modules()}
    return {
        path: module
        for path, module in model.named_modules()
        if id(module) in decoding
        and type(module) in (nn.Linear, Conv1D)
        and type(module.weight) is nn.Parameter
        and module.weight.is_floating_point()
        and ".lora_" not in path
        and len(weight := weight_of(module)) >= LEAST_OUTPUTS
        and weight.shape[1] % GROUP == 0
    }


def weight_of(module: Any) -> Tensor:
    """[outputs, inputs]. GPT-2 keeps it the other way round."""
    return module.weight.detach().T if type(module) is Conv1D else module.weight.detach()


def skeleton(
    module: Any,
    forwards: Mapping[str, Callable[..., Any]],
    resident: Mapping[str, Mapping[str, Tensor]],
    path: str = "",
) -> Any:
    """A copy of the module tree that shares the weights, buffers and hooks, so only a view of it may run.

    The modules at some paths get `forwards`. Offloaded ones that are in `resident` get those tensors, and fetch none.
    """
    twin, prefix = shallow_copy(module), f"{path}." if path else ""
    state = vars(twin)
    state["_modules"] = {
        name: None if child is None else skeleton(child, forwards, resident, prefix + name)
        for name, child in module._modules.items()
    }
    state.pop("_compiled_call_impl", None)
    if path in resident or not is_dispatched(module):  # a compiled `forward` is bound to the original modules
        state.pop("forward", None)
    for table in ("_parameters", "_buffers") if path in resident else ():
        state[table] = {name: resident[path].get(name, one) for name, one in state[table].items()}
    if path in forwards:
        state["forward"] = forwards[path]
        state.pop("_old_forward", None)
    return twin

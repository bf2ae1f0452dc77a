"""Offers the Triton kernels to a view, each after its check on first use."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from ...core.layout import Layout
from ...core.operators import Operators, Rotation
from ..samples import Heads
from . import attention, checks, pointwise

ACTIVATIONS = ("SiLU", "SiLUActivation", "GELUTanh")  # classes without settings that matter


class TritonOperators(Operators):
    fuses_rotation = True

    def __init__(self, replayed: bool) -> None:
        """`replayed` says whether they will run in CUDA graphs, where launching a kernel costs nothing."""
        self._replayed = replayed

    def flat_attention(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float, softcap: float | None
    ) -> Tensor | None:
        kind = Heads(query.device, query.dtype, query.shape[1], key.shape[1], query.shape[3], softcap)
        if not (attention.fits(query, key, value, layout) and checks.attention_passes(kind, self._replayed)):
            return None
        return attention.attention(query, key, value, layout, scale, softcap)

    def can_rotate(self, stock: Callable[..., Any], rotation: Rotation) -> bool:
        query, key, cos, _ = rotation
        if not pointwise.rotation_fits(rotation):
            return False
        kind = Heads(query.device, query.dtype, query.shape[1], key.shape[1], query.shape[3])
        return checks.rotation_passes(stock, kind, cos.shape[2], self._replayed)

    def rotate_and_store(
        self, rotation: Rotation, value: Tensor, query: Tensor, pool: tuple[Tensor, Tensor], slots: Tensor
    ) -> None:
        pointwise.rotate_and_store(rotation, value, query, pool, slots)

    def forward_for(self, module: Any) -> Callable[..., Tensor] | None:
        if not _is_simple_norm(module):
            return None
        kind: Any = type(module)
        parameters = module._parameters
        settings = {name: one for name, one in vars(module).items() if name[0] != "_" and not callable(one)}
        epsilon = settings.get("variance_epsilon", settings.get("eps"))
        if not isinstance(epsilon, float) or not all(isinstance(one, int | float | None) for one in settings.values()):
            return None

        def forward(hidden_states: Tensor) -> Tensor:
            if pointwise.norm_fits(hidden_states, weight := parameters["weight"]):
                like = Heads(weight.device, weight.dtype, 1, 1, len(weight))
                if form := checks.norm_form(kind.forward, kind, tuple(settings.items()), epsilon, like, self._replayed):
                    return pointwise.rms_norm(hidden_states, weight, epsilon, form)
            return kind.forward(module, hidden_states)

        return forward

    def forward_over(self, module: Any, children: Mapping[str, Any]) -> Callable[..., Tensor] | None:
        activation: Any = type(children.get("act_fn"))
        if activation.__name__ not in ACTIVATIONS or not _is_gated_mlp(module) or _has_hooks(children["act_fn"]):
            return None

        def forward(x: Tensor) -> Tensor:
            gate, up = children["gate_proj"](x), children["up_proj"](x)
            if pointwise.gated_fits(gate, up):
                like = Heads(gate.device, gate.dtype, 1, 1, 1)
                if (gelu := checks.is_gelu(activation, like, self._replayed)) is not None:
                    return children["down_proj"](pointwise.gated(gate, up, gelu))
            return children["down_proj"](children["act_fn"](gate) * up)

        return forward


def _is_simple_norm(module: nn.Module) -> bool:
    kind = type(module)
    return (
        kind.__name__.endswith("RMSNorm")
        and kind.__module__.startswith("transformers.")
        and list(module._parameters) == ["weight"]
        and module._parameters["weight"] is not None
        and not (module._buffers or module._modules)
        and len(inspect.signature(kind.forward).parameters) == 2
    )


def _is_gated_mlp(module: nn.Module) -> bool:
    """Transformers copies this code into most of its models' files."""
    from transformers.models.llama.modeling_llama import LlamaMLP

    own, llama = (getattr(kind.forward, "__code__", None) for kind in (type(module), LlamaMLP))
    names = ("down_proj", "act_fn", "gate_proj", "up_proj")
    return own is not None and llama is not None and own.co_names == names and own.co_code == llama.co_code


def _has_hooks(module: Any) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)

"""The operators chosen for one model on this processor."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ...core.operators import Operators
from ...utils import disk_cache
from . import attention, autotune, host, linear, norm

FEW_QUERIES = 12  # beyond this, the matrix products of SDPA are faster
_sdpa = AttentionInterface()["sdpa"]


class CpuOperators(Operators):
    """Stand-ins for a model's linear layers, its RMS norms and its SDPA attention."""

    def __init__(self, dtype: torch.dtype, lanes: int, available: dict[str, autotune.Route], names: list[str]) -> None:
        self._dtype, self._lanes, self._routes = dtype, lanes, [available[name] for name in names]
        # Where the product is widened even for long inputs, 16-bit arithmetic is emulated.
        emulated = dtype != torch.float32 and names[-1] in ("kernel", "widened")
        self._attention_name = f"hf_specgen_cpu_{lanes}{'_widened' * emulated}"
        AttentionInterface.register(self._attention_name, partial(_attend, lanes=lanes, widen=emulated))

    @classmethod
    def for_model(cls, model: nn.Module, dtype: torch.dtype, prepack: bool) -> "CpuOperators | None":
        lanes = host.vector_lanes()
        if lanes is None or dtype not in host.STORAGE:
            return None
        layers: list[Any] = [module for module in model.modules() if _is_plain_linear(module, dtype, lanes)]
        resident = [layer.weight for layer in layers if not layer.weight.is_meta]
        if not layers:
            return cls(dtype, lanes, {"stock": nn.functional.linear}, ["stock"] * len(autotune.TUNED_ROWS))
        prepack = prepack and len(resident) == len(layers)  # offloaded weights would be packed anew in every pass
        shapes = sorted((*layer.weight.shape, layer.weight.is_meta) for layer in layers)
        key = [str(dtype), lanes, shapes, host.source_digest()]

        def weights() -> list[Tensor]:
            return resident if len(resident) > 1 else _stand_ins(layers[0].weight)

        with host.kernel_threads():
            prefetch = disk_cache.remembered(
                "prefetch", key, lambda: autotune.best_prefetch(weights(), lanes), valid=linear.PREFETCHES.__contains__
            )
            available = autotune.available_routes(dtype, lanes, prepack, prefetch)
            winners = disk_cache.remembered(
                "linear",
                [*key, sorted(available)],
                lambda: autotune.race(weights(), available),
                valid=lambda names: len(names) == len(autotune.TUNED_ROWS) and set(names) <= set(available),
            )
        return cls(dtype, lanes, available, winners)

    def attention_name(self, config: Any) -> str | None:
        return self._attention_name if config._attn_implementation == "sdpa" else None

    def usable(self) -> bool:
        for route in set(self._routes):
            if isinstance(route, autotune.Prepacked):
                route.drop_stale()
        return host.vector_lanes() is not None

    def running(self) -> AbstractContextManager[None]:
        return host.kernel_threads()

    def forward_for(self, module: Any) -> Callable[..., Tensor] | None:
        if _is_plain_linear(module, self._dtype, self._lanes):
            return self._linear(module)
        return self._norm(module) if norm.is_plain_norm(module, self._dtype, self._lanes) else None

    def _norm(self, module: Any) -> Callable[..., Tensor]:
        parameters, address, size = module._parameters, module.weight.data_ptr(), len(module.weight)
        dtype, lanes, epsilon = self._dtype, self._lanes, module.variance_epsilon

        def forward(hidden_states: Tensor) -> Tensor:
            weight = parameters["weight"]
            if (
                weight.data_ptr() == address
                and hidden_states.dtype == dtype
                and hidden_states.shape[-1] == size
                and hidden_states.is_cpu
            ):
                return norm.rms_norm(hidden_states, weight, epsilon, lanes=lanes)
            return type(module).forward(module, hidden_states)

        return forward

    def _linear(self, module: Any) -> Callable[[Tensor], Tensor]:
        features, parameters, address = module.weight.shape[1], module._parameters, module.weight.data_ptr()
        dtype, lanes, by_rows, last = self._dtype, self._lanes, self._routes, len(self._routes) - 1

        def forward(input: Tensor) -> Tensor:
            weight, bias = parameters["weight"], parameters.get("bias")
            # The kernel trusts its addresses, and the weights may have been cast, moved or fetched since.
            same = address != 0 and weight.data_ptr() == address and (bias is None or bias.dtype == dtype)
            if (
                (same or (_is_plain_linear(module, dtype, lanes, ("cpu",)) and weight.shape[1] == features))
                and input.dtype == dtype
                and input.shape[-1] == features
                and input.is_cpu
            ):
                return by_rows[bisect_left(autotune.TUNED_ROWS, input.numel() // features, hi=last)](
                    input, weight, bias
                )
            return nn.functional.linear(input, weight, bias)

        return forward


def _stand_ins(like: Tensor) -> list[Tensor]:
    """To race on, where no weights stay in memory."""
    return [torch.ones((min(len(like), 4096), like.shape[1]), dtype=like.dtype) for _ in range(4)]


def _is_plain_linear(module: Any, dtype: torch.dtype, lanes: int, places: tuple[str, ...] = ("cpu", "meta")) -> bool:
    """Subclasses and tensor subclasses (quantised, sharded) have arithmetic of their own."""
    return (
        type(module) is nn.Linear
        and all(
            tensor is None
            or (
                type(tensor) is nn.Parameter
                and tensor.device.type in places
                and tensor.dtype == dtype
                and tensor.is_contiguous()
            )
            for tensor in (module.weight, module.bias)
        )
        and (module.bias is None or module.bias.shape == module.weight.shape[:1])
        and linear.fits(module.weight, lanes)
    )


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    lanes: int,
    widen: bool,
    **options: Any,
) -> tuple[Tensor, None]:
    mask, queries = attention_mask, query.shape[2]
    ordinary = not options.get("dropout") and all(
        options.get(name) is None for name in ("softcap", "position_bias", "s_aux")
    )
    # Without a mask, several queries mean "causal", which SDPA does well.
    few = queries == 1 or (mask is not None and queries <= FEW_QUERIES)
    if ordinary and few and attention.fits(query, key, value, mask, lanes):
        scale = options.get("scaling")
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        return attention.attention(query, key, value, mask, scale, lanes=lanes), None
    if ordinary and widen and queries > 1 and (mask is None or mask.dtype == torch.bool):
        result, _ = _sdpa(module, query.float(), key.float(), value.float(), mask, **options)
        return result.to(query.dtype), None
    return _sdpa(module, query, key, value, mask, **options)

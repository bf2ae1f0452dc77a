"""The operators chosen for one model on this processor."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ... import disk_cache
from . import attention, host, linear, routes

FEW_QUERIES = 12  # beyond this, the matrix products of SDPA are faster
_sdpa = AttentionInterface()["sdpa"]


class CpuOperators:
    """Stand-ins for a model's linear layers and its SDPA attention. Use them inside `running()`."""

    def __init__(self, dtype: torch.dtype, lanes: int, routes_by_rows: list[routes.Route]) -> None:
        self._dtype, self._lanes, self._routes = dtype, lanes, routes_by_rows
        # Where widening or our kernel beats stock on long inputs, 16-bit arithmetic is emulated.
        emulated = dtype != torch.float32 and not (
            routes_by_rows[-1] is nn.functional.linear or isinstance(routes_by_rows[-1], routes.Prepacked)
        )
        self.attention_name = f"hf_specgen_cpu_{lanes}{'_widened' * emulated}"
        AttentionInterface.register(self.attention_name, partial(_attend, lanes=lanes, widen=emulated))

    @classmethod
    def for_model(cls, model: nn.Module, dtype: torch.dtype, prepack: bool) -> "CpuOperators | None":
        lanes = host.vector_lanes()
        if lanes is None or dtype not in host.STORAGE:
            return None
        layers: list[Any] = [module for module in model.modules() if _is_plain_linear(module, dtype, lanes)]
        available = routes.available_routes(dtype, lanes, prepack)
        if not layers:
            return cls(dtype, lanes, [available["stock"]] * len(routes.RACED_ROWS))
        shapes = sorted(tuple(layer.weight.shape) for layer in layers)
        with host.kernel_threads():
            winners = disk_cache.remembered(
                "linear",
                [str(dtype), lanes, shapes, sorted(available), host.source_digest()],
                lambda: routes.race(layers, available),
                valid=lambda names: len(names) == len(routes.RACED_ROWS) and set(names) <= set(available),
            )
        return cls(dtype, lanes, [available[name] for name in winners])

    def usable(self) -> bool:
        """Called before each request, since weights and the process may have changed."""
        for route in set(self._routes):
            if isinstance(route, routes.Prepacked):
                route.drop_stale()
        return host.vector_lanes() is not None

    def running(self) -> AbstractContextManager[None]:
        return host.kernel_threads()

    def linear_forward(self, module: Any) -> Callable[[Tensor], Tensor] | None:
        """A faster `forward` for this module, or None if it is not a linear layer that we can run."""
        if not _is_plain_linear(module, self._dtype, self._lanes):
            return None
        weight, bias, features = module.weight, module.bias, module.weight.shape[1]
        parameters, address = module._parameters, weight.data_ptr()
        dtype, by_rows, last = self._dtype, self._routes, len(self._routes) - 1

        def forward(input: Tensor) -> Tensor:
            # The kernel trusts its addresses, and the model may have been cast or moved since.
            moved = parameters["weight"].data_ptr() != address or (bias is not None and bias.dtype != dtype)
            if moved or input.dtype != dtype or input.shape[-1] != features or not input.is_cpu:
                return nn.functional.linear(input, module.weight, module.bias)
            rows = input.numel() // features
            return by_rows[bisect_left(routes.RACED_ROWS, rows, hi=last)](input, weight, bias)

        return forward


def _is_plain_linear(module: Any, dtype: torch.dtype, lanes: int) -> bool:
    """Subclasses and tensor subclasses (quantised, sharded) have arithmetic of their own."""
    return (
        type(module) is nn.Linear
        and all(
            tensor is None
            or (type(tensor) is nn.Parameter and tensor.is_cpu and tensor.dtype == dtype and tensor.is_contiguous())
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

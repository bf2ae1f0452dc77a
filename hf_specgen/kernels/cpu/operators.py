"""The operators chosen for one model on this processor."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...core.layout import Layout
from ...core.operators import Operators
from ...utils import disk_cache
from ...utils.context import set_to
from . import attention, autotune, host, linear, norm
from .low_bit import codebook

FEW_QUERIES = 64  # with a mask and more queries than this, the matrix products of SDPA are faster
_batch_invariant = ContextVar("batch_invariant", default=False)


class CpuOperators(Operators):
    """Replacements for a model's linear layers, its RMS norms and its attention."""

    def __init__(self, dtype: torch.dtype, lanes: int, available: dict[str, autotune.Linear], names: list[str]) -> None:
        self._dtype, self._lanes, self._by_rows = dtype, lanes, [available[name] for name in names]
        self._codebook_wins = [False] * len(names)  # by rows: whether we run bitsandbytes' 4-bit layers
        self._prepacked = [one for one in available.values() if isinstance(one, autotune.Prepacked)]
        # Our kernels add in the same order for any number of rows. In float32 the order hardly ever changes a token.
        ours = available.get("paired" if "paired" in names else "kernel")
        self._invariant = self._by_rows if ours is None or dtype == torch.float32 else [ours] * len(names)
        # If a float32 product wins even for long inputs, the processor has no 16-bit arithmetic.
        emulated = dtype != torch.float32 and names[-1] in ("kernel", "widened")
        self._attention_name = f"hf_specgen_cpu_{lanes}{'_widened' * emulated}"
        AttentionInterface.register(self._attention_name, partial(_attend, lanes=lanes, widen=emulated))

    @classmethod
    def for_model(cls, model: nn.Module, dtype: torch.dtype, prepack: bool) -> "CpuOperators | None":
        lanes = host.vector_lanes()
        if lanes is None or dtype not in host.STORAGE:
            return None
        operators = cls._for_linear_layers(model, dtype, lanes, prepack)
        quantised: list[Any] = [module for module in model.modules() if codebook.fits(module, lanes)]
        if quantised:
            layer = max(quantised, key=lambda one: one.weight.nbytes)
            with host.kernel_threads():
                operators._codebook_wins = disk_cache.remembered(
                    "codebook",
                    [str(dtype), lanes, list(layer.weight.quant_state.shape), host.source_digest()],
                    lambda: autotune.wins_by_rows(layer, operators._codebook(layer, always=True), dtype),
                    valid=lambda wins: len(wins) == len(autotune.TUNED_ROWS),
                )
        return operators

    @classmethod
    def _for_linear_layers(cls, model: nn.Module, dtype: torch.dtype, lanes: int, prepack: bool) -> "CpuOperators":
        layers: list[Any] = [module for module in model.modules() if _is_plain_linear(module, dtype, lanes)]
        resident = [layer.weight for layer in layers if not layer.weight.is_meta]
        if not layers:
            return cls(dtype, lanes, {"stock": nn.functional.linear}, ["stock"] * len(autotune.TUNED_ROWS))
        prepack = prepack and len(resident) == len(layers)  # offloaded weights would be packed anew in every pass
        shapes = sorted((*layer.weight.shape, layer.weight.is_meta) for layer in layers)
        key = [str(dtype), lanes, shapes, host.source_digest()]

        def weights() -> list[Tensor]:
            return resident if len(resident) > 1 else _dummy_weights(layers[0].weight)

        with host.kernel_threads():
            prefetch = disk_cache.remembered(
                "prefetch", key, lambda: autotune.best_prefetch(weights(), lanes), valid=linear.PREFETCHES.__contains__
            )
            available = autotune.implementations(dtype, lanes, prepack, prefetch)
            winners = disk_cache.remembered(
                "linear",
                [*key, sorted(available)],
                lambda: autotune.fastest_by_rows(weights(), available),
                valid=lambda names: len(names) == len(autotune.TUNED_ROWS) and set(names) <= set(available),
            )
        return cls(dtype, lanes, available, winners)

    def attention_name(self, config: Any) -> str | None:
        return self._attention_name if config._attn_implementation == "sdpa" else None

    def flat_attention(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float, softcap: float | None
    ) -> Tensor | None:
        if softcap is not None or not attention.fits(query, key, value, None, self._lanes):
            return None
        return attention.attention(query, key, value, layout, scale, lanes=self._lanes)

    def usable(self) -> bool:
        for prepacked in self._prepacked:
            prepacked.drop_stale()
        return host.vector_lanes() is not None

    @contextmanager
    def running(self, batch_invariant: bool = False) -> Iterator[None]:
        with set_to(_batch_invariant, batch_invariant), host.kernel_threads():
            yield

    def release(self) -> None:
        for prepacked in self._prepacked:
            prepacked.release()

    def forward_for(self, module: Any) -> Callable[..., Tensor] | None:
        if _is_plain_linear(module, self._dtype, self._lanes):
            return self._linear(module)
        if any(self._codebook_wins) and codebook.fits(module, self._lanes):
            return self._codebook(module)
        return self._norm(module) if norm.is_plain_norm(module, self._dtype, self._lanes) else None

    def _codebook(self, module: Any, always: bool = False) -> Callable[[Tensor], Tensor]:
        lanes, wins, checked = self._lanes, self._codebook_wins, [0]

        def forward(x: Tensor) -> Tensor:
            features = module.weight.quant_state.shape[1]
            rows = bisect_left(autotune.TUNED_ROWS, x.numel() // features, hi=len(wins) - 1)
            is_wanted = always or wins[rows] or (_batch_invariant.get() and wins[0])
            # bitsandbytes repacks the weights in the layer's first pass of its own, and again after they are saved.
            if is_wanted and (address := module.weight.data_ptr()) != checked[0]:
                checked[0] = address if (is_wanted := codebook.fits(module, lanes)) else 0
            if is_wanted and x.is_cpu and x.dtype in host.STORAGE and x.shape[-1] == features:
                return codebook.codebook_linear(x, module, lanes=lanes)
            return module.forward(x)

        return forward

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
        dtype, lanes, last = self._dtype, self._lanes, len(self._by_rows) - 1

        def forward(input: Tensor) -> Tensor:
            weight, bias = parameters["weight"], parameters.get("bias")
            # The kernel does not check its addresses, and the weights may have been cast, moved or fetched since.
            same = address != 0 and weight.data_ptr() == address and (bias is None or bias.dtype == dtype)
            if (
                (same or (_is_plain_linear(module, dtype, lanes, ("cpu",)) and weight.shape[1] == features))
                and input.dtype == dtype
                and input.shape[-1] == features
                and input.is_cpu
            ):
                by_rows = self._invariant if _batch_invariant.get() else self._by_rows
                return by_rows[bisect_left(autotune.TUNED_ROWS, input.numel() // features, hi=last)](
                    input, weight, bias
                )
            return nn.functional.linear(input, weight, bias)

        return forward


def _dummy_weights(like: Tensor) -> list[Tensor]:
    """Weights to autotune on, for a model whose own are offloaded."""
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
    sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]
    if ordinary and widen and queries > 1 and (mask is None or mask.dtype == torch.bool):
        result, _ = sdpa(module, query.float(), key.float(), value.float(), mask, **options)
        return result.to(query.dtype), None
    return sdpa(module, query, key, value, mask, **options)

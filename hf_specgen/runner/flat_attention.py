"""The cache layers and the attention function that let an unchanged model run a flat pass.

A layer of the cache stores the new keys and values in their slots, and returns the whole pool. Our attention
function then reads only each token's own slots. Whatever it does not expect is an error, so that a model that does
more with its keys or its mask fails the probe and gets padded passes.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, DynamicCache
from transformers.cache_utils import DynamicLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..core.layout import Layout, Span
from ..core.operators import Operators, Rotation
from ..utils.context import set_to
from .flat_pass import PoolPass
from .kv_pool import KVPool

FLAT_ATTENTION = "hf_specgen_flat"
# A flat pass has no single length. A model that takes its positions from this one fails the probe.
CLAIMED_LENGTH = 100_000
_current: ContextVar["FlatAttention"] = ContextVar("flat_attention")


class FlatAttention:
    """The state of one pass."""

    def __init__(self, plans: Mapping[KVPool, PoolPass], mask: Tensor, operators: Operators, backend: str) -> None:
        """`backend` names the attention function for all that `operators` do not take."""
        self._mask, self._operators, self._backend = mask, operators, backend
        self._layers = {
            layer: (keys, values, plan, pool.shape.window)
            for pool, plan in plans.items()
            for layer, (keys, values) in pool.by_layer.items()
        }
        self._layer_of_keys = {id(keys): layer for layer, (keys, *_) in self._layers.items()}
        self._unattended: set[int] = set()
        self._deferred: tuple[Rotation, Tensor] | None = None  # and the tensor for its rotated queries

    @contextmanager
    def running(self) -> Iterator[None]:
        with set_to(_current, self):
            yield
        if self._unattended:
            raise RuntimeError("A layer stored keys, but did not use Transformers' attention interface.")

    @staticmethod
    def of_layer(layer: int) -> tuple[Tensor, Tensor, PoolPass]:
        """In the pass that is running: a layer's keys and values, and where its tokens go."""
        return _current.get()._layers[layer][:3]

    @staticmethod
    def rotate_later(stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Stands in for a model's `apply_rotary_pos_emb`. One kernel does the work when the keys are stored."""
        self = _current.get()
        if options or len(arguments) != 4 or not self._operators.can_rotate(stock, rotation := Rotation(*arguments)):
            return stock(*arguments, **options)
        self._deferred = rotation, rotation.query.new_empty(rotation.query.shape)
        return self._deferred[1], rotation.key

    def store(self, layer: int, new_keys: Tensor, new_values: Tensor) -> tuple[Tensor, Tensor]:
        keys, values, plan, _ = self._layers[layer]
        if self._deferred is None:
            keys.index_copy_(2, plan.slots, new_keys)
            values.index_copy_(2, plan.slots, new_values)
        elif new_keys is self._deferred[0].key:
            (rotation, query), self._deferred = self._deferred, None
            self._operators.rotate_and_store(rotation, new_values, query, (keys, values), plan.slots)
        self._unattended.add(layer)
        return keys, values

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Any) -> Tensor:
        layer = self._layer_of_keys[id(key)]
        _, values, plan, window = self._layers[layer]
        is_our_mask = mask is self._mask or mask.device != self._mask.device  # accelerate copies it to other devices
        if value is not values or not is_our_mask or options.get("position_bias") is not None:
            raise RuntimeError("The model changed the values or the mask on their way to its attention function.")
        if self._deferred is not None:
            raise RuntimeError("The model did not store the keys that it had rotated.")
        if options.get("sliding_window") != window:
            raise RuntimeError("The model and its cache disagree on the sliding window.")
        self._unattended.discard(layer)

        def backend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
            return self._call_backend(module, query, key, value, mask, options)

        parts = []
        if plan.trees is not None:
            own = query[:, :, : len(plan.trees.entries)] if plan.chunks else query
            found = self._call_kernel(own, key, value, plan.trees, options)
            parts.append(attend_padded(backend, own, key, value, plan.trees) if found is None else found)
        parts += [_attend_span(backend, query, key, value, span, layout) for span, layout in plan.chunks]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def _call_kernel(self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, options: Any) -> Tensor | None:
        if options.get("dropout") or options.get("s_aux") is not None:
            return None
        scale = query.shape[3] ** -0.5 if options.get("scaling") is None else options["scaling"]
        softcap = options.get("softcap") if self._backend == "eager" else None  # SDPA never caps scores
        return self._operators.flat_attention(query, key, value, layout, scale, softcap)

    def _call_backend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Any
    ) -> Tensor:
        """No mask means causal attention."""
        if self._backend != "eager":
            return ALL_ATTENTION_FUNCTIONS[self._backend](module, query, key, value, mask, **options | _CAUSAL)[0]
        if mask is None:
            mask = query.new_ones((1, 1, query.shape[2], query.shape[2]), dtype=torch.bool).tril()
        additive = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, torch.finfo(query.dtype).min)
        eager = sys.modules[type(module).forward.__module__].eager_attention_forward  # each model file has its own
        return eager(module, query, key, value, additive, **options)[0]


_CAUSAL = {"is_causal": True}
Backend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def _attend_span(
    backend: Backend, query: Tensor, key: Tensor, value: Tensor, span: Span, layout: Layout | None
) -> Tensor:
    query, slots = query.narrow(2, span.first_query, span.queries), slice(span.first_slot, span.end_slot)
    return backend(query, key[:, :, slots], value[:, :, slots], None if layout is None else layout.mask)


def attend_padded(backend: Backend, query: Tensor, key: Tensor, value: Tensor, layout: Layout) -> Tensor:
    """Without a kernel, only attention is padded: one call for all sequences is cheaper than one for each."""
    if len(layout.spans) == 1:
        return _attend_span(backend, query, key, value, layout.spans[0], layout)
    query = query[0, :, layout.padded_queries].transpose(0, 1)
    key, value = (states[0, :, layout.padded_slots].transpose(0, 1) for states in (key, value))
    return backend(query, key, value, layout.mask).flatten(0, 1)[None, layout.unpadded_queries]


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    return _current.get().attend(module, query, key, value, attention_mask, options), None


class _PoolLayer(DynamicLayer):
    def __init__(self, layer: int) -> None:
        super().__init__()
        self.is_initialized, self._layer = True, layer

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return _current.get().store(self._layer, key_states, value_states)

    def get_seq_length(self) -> int:
        return CLAIMED_LENGTH


def flat_cache(layers: int) -> DynamicCache:
    """The cache to give to the model in flat passes."""
    AttentionInterface.register(FLAT_ATTENTION, _attend)
    cache = DynamicCache()
    cache.layers = [_PoolLayer(layer) for layer in range(layers)]
    return cache

"""A Llama-style decoder layer as a dozen kernel calls, with no modules or tensors between them.

In a low-bit step the weights are read so quickly that Python's share would otherwise be about a third. A layer
is recognised by the names of its parts, and the result is then checked against the model's own layers.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...kernels.cpu import attention, host, norm
from ...kernels.cpu.elementwise import build_gated_silu, build_rotate_and_store
from ...kernels.cpu.low_bit.format import PANEL
from ...kernels.cpu.low_bit.layer import KernelLinear
from ...runner.flat_attention import FlatAttention
from ...runner.layers import decoder_layers

_LINEAR = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
_NORMS = ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm")


def fuse_layers(draft_model: Any) -> bool:
    """Replace the `forward` of each layer of a skeleton that has the usual parts. Returns whether any has."""
    lanes, fused = host.vector_lanes(), False
    for layer in (decoder_layers(draft_model) or ()) if lanes else ():
        parts = dict(layer.named_modules())
        if _fits(parts, lanes or 0):
            vars(layer)["forward"], fused = FusedLayer(parts, lanes or 0), True
    return fused


def _fits(parts: Mapping[str, Any], lanes: int) -> bool:
    """The kernels do not check their addresses, so every size is checked here."""
    linears: list[Any] = [vars(parts[name]).get("forward") if name in parts else None for name in _LINEAR]
    if not all(isinstance(one, KernelLinear) and one.outputs % PANEL == 0 for one in linears):
        return False
    query, key, value, output, gate, up, down = linears
    size, width = getattr(parts["self_attn"], "head_dim", 0), query.features
    norms = {name: parts[name] for name in _NORMS if name in parts}
    return (
        0 < size <= 256
        and size % (2 * lanes) == 0
        and key.outputs % size == query.outputs % key.outputs == 0
        and (value.outputs, output.features, up.outputs, down.features)
        == (key.outputs, query.outputs, *[gate.outputs] * 2)
        and {key.features, value.features, output.outputs, gate.features, up.features, down.outputs} == {width}
        and len({one.dtype for one in linears}) == 1
        and norms.keys() >= set(_NORMS[:2])
        and all(norm.is_plain_norm(one, query.dtype, lanes) for one in norms.values())
        and all(len(one.weight) == (size if "." in name else width) for name, one in norms.items())
    )


class FusedLayer:
    def __init__(self, parts: Mapping[str, Any], lanes: int) -> None:
        self._parts = parts  # keeps the tensors behind the addresses alive
        linears, own = [parts[name].forward for name in _LINEAR], parts["self_attn"]
        self._linears, self._dtype = [one.on_addresses() for one in linears], linears[0].dtype
        self._sizes = linears[0].features, linears[0].outputs, linears[1].outputs, linears[4].outputs
        self._index, self._head_size, self._scale = own.layer_idx, own.head_dim, float(own.scaling)
        self._norms = [self._norm(parts.get(name), lanes) for name in _NORMS]
        self._rotate = build_rotate_and_store(self._dtype, lanes, own.head_dim)
        self._attend = attention.build_attention(self._dtype, lanes, own.head_dim)
        self._gate = build_gated_silu(self._dtype, lanes)

    def _norm(self, module: Any, lanes: int) -> Callable[[int, int, int], None]:
        if module is None:
            return lambda *_: None
        kernel, weight, epsilon = norm.build_norm(self._dtype, lanes), module.weight.detach(), module.variance_epsilon
        size = len(weight)
        return lambda inputs, result, rows: kernel(inputs, weight.data_ptr(), result, rows, size, epsilon)

    def __call__(self, hidden_states: Tensor, *_: Any, position_embeddings: tuple[Tensor, Tensor], **__: Any) -> Tensor:
        """Adds to `hidden_states` in place."""
        (width, query_width, key_width, inner), size = self._sizes, self._head_size
        keys, values, plan = FlatAttention.of_layer(self._index)
        (cos, sin), layout, tokens = position_embeddings, plan.trees, len(plan.slots)
        heads, key_heads, slots = query_width // size, key_width // size, keys.shape[2]
        tensors = hidden_states, cos, sin, keys, values
        shapes = (1, tokens, width), *[(1, tokens, size)] * 2, *[(1, key_heads, slots, size)] * 2
        if layout is None or plan.chunks or not all(map(self._is_as_expected, tensors, shapes)):
            raise RuntimeError("This layer's inputs are not those of a Llama layer.")

        item, threads = self._dtype.itemsize * tokens, torch.get_num_threads()
        scratch = hidden_states.new_empty(tokens * (width + 2 * (query_width + key_width + inner)))
        states, normed = hidden_states.data_ptr(), scratch.data_ptr()
        query = normed + width * item
        mixed = query + query_width * item
        key = mixed + query_width * item
        value = key + key_width * item
        gates = value + key_width * item
        ups = gates + inner * item
        to_query, to_key, to_value, to_output, to_gate, to_up, to_down = self._linears
        before_attention, before_mlp, norm_queries, norm_keys = self._norms

        before_attention(states, normed, tokens)
        to_query(normed, query, tokens, 0, threads)
        to_key(normed, key, tokens, 0, threads)
        to_value(normed, value, tokens, 0, threads)
        norm_queries(query, query, tokens * heads)
        norm_keys(key, key, tokens * key_heads)
        cached = keys.data_ptr(), values.data_ptr()
        angles = cos.data_ptr(), sin.data_ptr()
        self._rotate(query, key, value, *angles, *cached, plan.slots.data_ptr(), tokens, heads, key_heads, slots)
        self._attend(
            (query, 0, size, query_width),
            (cached[0], 0, slots * size, size),
            (cached[1], 0, slots * size, size),
            (layout.entries.data_ptr(), layout.entries.shape[1]),
            (0, 0, 0),
            mixed,
            (1, heads, heads // key_heads, tokens, layout.most_slots),
            self._scale,
            threads,
        )
        to_output(mixed, states, tokens, 1, threads)

        before_mlp(states, normed, tokens)
        to_gate(normed, gates, tokens, 0, threads)
        to_up(normed, ups, tokens, 0, threads)
        self._gate(gates, ups, tokens * inner)
        to_down(gates, states, tokens, 1, threads)
        return hidden_states

    def _is_as_expected(self, tensor: Tensor, shape: tuple[int, ...]) -> bool:
        return tensor.shape == shape and tensor.dtype == self._dtype and tensor.is_cpu and tensor.is_contiguous()

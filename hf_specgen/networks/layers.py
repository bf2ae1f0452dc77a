"""The decoder layer that the drafting networks share, with the weight names that their checkpoints use.

Transformers' layers cannot be used, because here keys and values also come from the target's hidden states.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class LayerConfig:
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    rope_parameters: dict[str, Any]
    max_position_embeddings: int
    attention_bias: bool = False
    head_norms: bool = True  # on queries and keys, as in Qwen3
    is_gemma: bool = False  # whether it is built like Gemma 4's layers
    keys_as_values: bool = False  # whether Gemma's values come from the keys' projection
    rotary_dim: int = 0  # how many of a head's first channels are rotated; 0 for all

    def rotating(self, share: float) -> "LayerConfig":
        rope = {key: value for key, value in self.rope_parameters.items() if key != "partial_rotary_factor"}
        return replace(self, rope_parameters=rope, rotary_dim=int(self.head_dim * share))

    def norm(self, size: int | None = None) -> nn.RMSNorm:
        return nn.RMSNorm(size or self.hidden_size, eps=self.rms_norm_eps)


Rotation = tuple[Tensor, Tensor]  # cosines and signed sines, [..., 1, head size]


class Rotary:
    """Rotary position embeddings.

    This is not an `nn.Module`, so that casting a network cannot round the frequencies.
    """

    def __init__(self, config: LayerConfig) -> None:
        from transformers.models.qwen3.modeling_qwen3 import Qwen3Config, Qwen3RotaryEmbedding  # slow to import

        upstream_config = Qwen3Config(
            head_dim=config.rotary_dim or config.head_dim,
            rope_parameters=dict(config.rope_parameters),
            max_position_embeddings=config.max_position_embeddings,
        )
        with torch.device("cpu"):
            upstream = Qwen3RotaryEmbedding(upstream_config)
        self.frequencies, self._scale = upstream.inv_freq.detach().clone(), upstream.attention_scaling

    def at(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        angles = positions[..., None, None] * self.frequencies.to(positions.device)
        cos, sin = angles.cos() * self._scale, angles.sin() * self._scale
        return torch.cat([cos, cos], dim=-1).to(dtype), torch.cat([-sin, sin], dim=-1).to(dtype)


def positions_from(first: int | Tensor, tokens: Tensor) -> Tensor:
    """`first` is the position of the first of these tokens, or already that of each."""
    return first if isinstance(first, Tensor) else torch.arange(first, first + len(tokens), device=tokens.device)


class Attention(nn.Module):
    def __init__(self, config: LayerConfig, input_size: int) -> None:
        super().__init__()
        self._head_size, bias = config.head_dim, config.attention_bias
        queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        self.q_proj = nn.Linear(input_size, queries, bias)
        self.k_proj = nn.Linear(input_size, keys, bias)
        self.v_proj = nn.Linear(input_size, keys, bias)
        self.o_proj = nn.Linear(queries, config.hidden_size, bias)
        self.q_norm, self.k_norm = (config.norm(config.head_dim) if config.head_norms else nn.Identity() for _ in "qk")

    def queries(self, states: Tensor, rotation: Rotation) -> Tensor:
        """[..., width] to [..., heads, head size]."""
        return rotated(self.q_norm(self._heads(self.q_proj(states))), rotation)

    def keys_values(self, states: Tensor, rotation: Rotation) -> Tensor:
        """[..., tokens, width] to [2, groups, ..., tokens, head size]."""
        keys = rotated(self.k_norm(self._heads(self.k_proj(states))), rotation)
        return torch.stack([keys.movedim(-2, 0), self._heads(self.v_proj(states)).movedim(-2, 0)])

    def _heads(self, projected: Tensor) -> Tensor:
        return projected.unflatten(-1, (-1, self._head_size))


class Layer(nn.Module):
    def __init__(self, config: LayerConfig, input_size: int) -> None:
        super().__init__()
        self.self_attn, self.mlp = Attention(config, input_size), Mlp(config)
        self.input_layernorm, self.post_attention_layernorm = config.norm(), config.norm()

    def finish(self, residual: Tensor, attended: Tensor) -> Tensor:
        states = residual + self.self_attn.o_proj(attended)
        return states + self.mlp(self.post_attention_layernorm(states))


class _GemmaAttention(Attention):
    def __init__(self, config: LayerConfig, input_size: int) -> None:
        super().__init__(config, input_size)
        self.v_norm = nn.RMSNorm(config.head_dim, eps=config.rms_norm_eps, elementwise_affine=False)
        if config.keys_as_values:
            del self.v_proj

    def queries(self, states: Tensor, rotation: Rotation) -> Tensor:
        """Gemma does not scale its scores, so this undoes what `attend` does."""
        return super().queries(states, rotation) * self._head_size**0.5

    def keys_values(self, states: Tensor, rotation: Rotation) -> Tensor:
        keys = self._heads(self.k_proj(states))
        values = self._heads(self.v_proj(states)) if hasattr(self, "v_proj") else keys
        return torch.stack([rotated(self.k_norm(keys), rotation).movedim(-2, 0), self.v_norm(values).movedim(-2, 0)])


class GemmaLayer(Layer):
    """It also normalises the output of each sublayer."""

    def __init__(self, config: LayerConfig, input_size: int) -> None:
        super().__init__(config, input_size)
        self.self_attn, self.layer_scalar = _GemmaAttention(config, input_size), nn.Parameter(torch.ones(1))
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = config.norm(), config.norm()

    def finish(self, residual: Tensor, attended: Tensor) -> Tensor:
        states, mlp = residual + self.post_attention_layernorm(self.self_attn.o_proj(attended)), self.mlp
        normed = self.pre_feedforward_layernorm(states)
        added = mlp.down_proj(nn.functional.gelu(mlp.gate_proj(normed), approximate="tanh") * mlp.up_proj(normed))
        return (states + self.post_feedforward_layernorm(added)) * self.layer_scalar


class Mlp(nn.Module):
    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        return self.down_proj(nn.functional.silu(self.gate_proj(states)) * self.up_proj(states))


def attend(
    queries: Tensor,  # [blocks, slots, heads, head size]
    context: Tensor | Sequence[Tensor],  # keys and values, each [groups, tokens, head size], shared by all blocks
    own: Tensor,  # [2, groups, blocks, keys, head size]
    sees_context: Tensor | None,  # [blocks, slots or 1, tokens]
    sees_own: Tensor | None,  # [slots, keys], or [blocks, 1, slots, keys]
) -> Tensor:
    """Attention over the context and each block's own keys, with one softmax.

    The two sets of keys are never concatenated, because that would copy the context for each block.
    """
    blocks, slots, _, size = queries.shape
    (groups, tokens, _), own = context[0].shape, own.to(context[0].dtype)
    grouped = (queries.to(own.dtype) * size**-0.5).unflatten(2, (groups, -1)).permute(2, 0, 3, 1, 4).contiguous()
    shape = grouped.shape[:-1]  # groups, blocks, heads in a group, slots
    far = (grouped.flatten(1, 3) @ context[0].mT).view(*shape, tokens)
    near = (grouped.flatten(2, 3) @ own[0].mT).view(*shape, -1)
    if sees_context is not None:
        far = far.masked_fill(~sees_context[:, None], -torch.inf)
    if sees_own is not None:
        near = near.masked_fill(~sees_own, -torch.inf)
    weights = torch.cat([far, near], dim=-1).softmax(dim=-1)
    far, near = weights.split([tokens, near.shape[-1]], dim=-1)
    mixed = (far.flatten(1, 3) @ context[1]).view_as(grouped) + (near.flatten(2, 3) @ own[1]).view_as(grouped)
    return mixed.permute(1, 3, 0, 2, 4).reshape(blocks, slots, -1).to(queries.dtype)


def rotated(states: Tensor, rotation: Rotation) -> Tensor:
    if (count := rotation[0].shape[-1]) < states.shape[-1]:
        return torch.cat([rotated(states[..., :count], rotation), states[..., count:]], dim=-1)
    return states * rotation[0] + states.roll(states.shape[-1] // 2, dims=-1) * rotation[1]

"""EAGLE-3 (arXiv 2503.01840): one layer drafts token by token, from the target's states and then from its own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .layers import Layer, LayerConfig, Rotary, positions_from
from .shared_embeddings import SharedEmbeddings
from .vocabulary import VocabularyConfig, VocabularyEnds


@dataclass(frozen=True)
class Eagle3Config:
    layer: LayerConfig
    vocabulary: VocabularyConfig
    taps: list[int]  # indices into the target's `hidden_states`, where 0 is the embedding
    target_width: int
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    window: int | None = None  # the most tokens of the text that a draft attends to, the root included


class Eagle3(VocabularyEnds):
    """The state at one position is paired with the token at the next, and predicts the token after that."""

    config: Eagle3Config

    def __init__(self, config: Eagle3Config) -> None:
        width, joined = config.layer.hidden_size, len(config.taps) * config.target_width
        super().__init__(config.vocabulary, width)
        self.config, self.rotary = config, Rotary(config.layer)
        self.input_norm = config.layer.norm(joined) if config.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(config.layer.norm(config.target_width) for _ in config.taps if config.fc_norm)
        self.fc, self.norm = nn.Linear(joined, width, bias=False), config.layer.norm()
        self.layers: Any = nn.ModuleList([Layer(config.layer, 2 * width)])
        self.layers[0].hidden_norm = config.layer.norm()

    def project(self, features: Tensor) -> Tensor:
        """Projects the target's concatenated auxiliary hidden states to this network's width."""
        features = self.input_norm(features)
        if self.config.fc_norm:
            taps = features.chunk(len(self.fc_norm), dim=-1)
            features = torch.cat([norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)], dim=-1)
        return self.fc(features)

    def read(self, features: Tensor, tokens: Tensor, first: int | Tensor, shared: SharedEmbeddings) -> Tensor:
        """The context's keys and values, [2, groups, tokens, head size].

        With only one layer, they depend only on the inputs, so no attention is computed.
        """
        inputs = self._inputs(self.project(features), tokens, shared)
        rotation = self.rotary.at(positions_from(first, inputs), inputs.dtype)
        return self.layers[0].self_attn.keys_values(inputs, rotation)

    def step(
        self,
        states: Tensor,
        tokens: Tensor,
        positions: Tensor,
        shared: SharedEmbeddings,
        attention: Callable[[Tensor, Tensor], Tensor],  # gets the nodes' queries, and their keys and values
    ) -> tuple[Tensor, Tensor]:
        """Returns the head's input, and the children's hidden states."""
        layer, inputs = self.layers[0], self._inputs(states, tokens, shared)
        rotation = self.rotary.at(positions, inputs.dtype)
        attended = attention(layer.self_attn.queries(inputs, rotation), layer.self_attn.keys_values(inputs, rotation))
        states = layer.finish(inputs[:, states.shape[1] :] if self.config.norm_before_residual else states, attended)
        normed = self.norm(states)
        return normed, normed if self.config.norm_output else states

    def _inputs(self, states: Tensor, tokens: Tensor, shared: SharedEmbeddings) -> Tensor:
        layer = self.layers[0]
        return torch.cat([layer.input_layernorm(self.embed(tokens, shared)), layer.hidden_norm(states)], dim=-1)

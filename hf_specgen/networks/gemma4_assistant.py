"""Gemma 4's assistants: a few layers that attend to the target's keys and values, and have none of their own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .shared_embeddings import SharedEmbeddings
from .vocabulary import VocabularyConfig, VocabularyEnds


@dataclass(frozen=True)
class AssistantConfig:
    vocabulary: VocabularyConfig
    taps: list[int]  # the index of the target's last hidden states


class Assistant(VocabularyEnds):
    """Runs the modules of Transformers' own class, on the nodes of several sequences at once."""

    def __init__(self, config: AssistantConfig, stock: Any) -> None:
        super().__init__(config.vocabulary, stock.pre_projection.out_features)
        self.config, self.fc, self.post_projection = config, stock.pre_projection, stock.post_projection
        self.layers, self.rotary, self.norm = stock.model.layers, stock.model.rotary_emb, stock.model.norm
        self.lm_head, self.clusters = stock.lm_head, stock.masked_embedding

    def target_widths(self) -> list[int]:
        return [self.post_projection.out_features]

    def head(self, shared: SharedEmbeddings) -> nn.Linear:
        return self.lm_head

    def logits(self, states: Tensor, head: Any) -> Tensor:
        if self.clusters is None:
            return head(states)
        logits = self.clusters(states[None], head.weight)[0]  # it scores only the likeliest clusters of tokens
        return logits if self.clusters.centroid_intermediate_top_k >= self.clusters.num_centroids else _banning(logits)

    def forward(
        self, states: Tensor, tokens: Tensor, positions: Tensor, shared: SharedEmbeddings, masks: Mapping[str, Any]
    ) -> tuple[Tensor, Tensor]:
        """The input of the output head, and the children's states. The masks bring the keys, for each kind of layer."""
        states = self.fc(torch.cat([self.embed(tokens, shared), states], dim=-1))[None]
        rotations = {kind: self.rotary(states, positions[None], kind) for kind in masks}
        no_keys = dict.fromkeys(masks, (states[..., :0], states[..., :0]))
        for layer in self.layers:
            kind = layer.self_attn.layer_type
            states = layer(
                states, shared_kv_states=no_keys, position_embeddings=rotations[kind], attention_mask=masks[kind]
            )
        normed = self.norm(states[0])
        return normed, self.post_projection(normed)


def _banning(logits: Tensor) -> Tensor:
    """The tokens that were not scored all have the lowest logit, and together they would take much probability."""
    return logits.masked_fill(logits == logits.amin(dim=-1, keepdim=True), -torch.inf)

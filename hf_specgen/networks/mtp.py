"""A model's own multi-token-prediction head (DeepSeek-V3, arXiv 2412.19437): one more of the model's own layers."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .shared_embeddings import SharedEmbeddings, linear_of
from .vocabulary import VocabularyConfig, VocabularyEnds


@dataclass(frozen=True)
class MtpConfig:
    vocabulary: VocabularyConfig
    taps: list[int]  # the index of the target's last hidden states
    state_first: bool  # whether the state goes before the embedding, where the two are joined


class MtpHead(VocabularyEnds):
    """The state at one position is paired with the token at the next, and predicts the token after that."""

    config: MtpConfig

    def __init__(self, config: MtpConfig, decoder: Any, fc: Tensor, embedding_norm: Tensor, state_norm: Tensor) -> None:
        """`decoder` is a model of the target's own class, with one layer."""
        super().__init__(config.vocabulary, len(fc))
        self.config, self.fc = config, linear_of(fc)
        self.layer, self.rotary, self.norm = decoder.layers[0], decoder.rotary_emb, decoder.norm
        self.embedding_norm, self.state_norm = copy.deepcopy(self.norm), copy.deepcopy(self.norm)
        self.embedding_norm.weight, self.state_norm.weight = nn.Parameter(embedding_norm), nn.Parameter(state_norm)

    def target_widths(self) -> list[int]:
        return [self.fc.out_features]

    def forward(
        self, states: Tensor, tokens: Tensor, positions: Tensor, shared: SharedEmbeddings, **attention: Any
    ) -> Tensor:
        """The input of the output head, which is also the next step's state. `attention` has the mask and the cache."""
        parts = [self.embedding_norm(self.embed(tokens, shared)), self.state_norm(states)]
        inputs = self.fc(torch.cat(parts[::-1] if self.config.state_first else parts, dim=-1))[None]
        return self.norm(self.layer(inputs, position_embeddings=self.rotary(inputs, positions[None]), **attention))[0]

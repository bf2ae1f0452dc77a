"""FlexDraft (arXiv 2605.20022): what mask rows need of their own to draft inside the target's last layers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .layers import Attention, LayerConfig, Rotary
from .shared_embeddings import SharedEmbeddings
from .vocabulary import VocabularyConfig, VocabularyEnds


@dataclass(frozen=True)
class FlexDraftConfig:
    layer: LayerConfig
    vocabulary: VocabularyConfig
    first_layer: int  # of the target, where the mask rows join
    layers: int
    block_size: int  # the rows of a group; the first stands for the bonus token, and drafts nothing
    calibration_rank: int  # 0 for no calibration
    calibrates_states: bool = False  # whether the calibration corrects the head's input instead of the logits
    starts_from_states: bool = False  # whether each slot has its own mask, to which the state of its node is added

    @property
    def taps(self) -> list[int]:
        return [self.first_layer]

    @property
    def kv_layers(self) -> list[int]:
        return list(range(self.first_layer, self.first_layer + self.layers))

    @property
    def drafts(self) -> int:
        return self.block_size - 1


class FlexDraft(VocabularyEnds):
    """A group of mask rows follows one node. It stands for the tokens after it, should the accepted path end there."""

    config: FlexDraftConfig

    def __init__(self, config: FlexDraftConfig) -> None:
        width, vocabulary = config.layer.hidden_size, config.vocabulary
        super().__init__(vocabulary, width)
        self.config, self.rotary = config, Rotary(config.layer)
        self.mask_embedding = nn.Parameter(torch.zeros(*[config.block_size] * config.starts_from_states, width))
        self.layers: Any = nn.ModuleList(
            nn.ModuleDict({"self_attn": Attention(config.layer, width)}) for _ in range(config.layers)
        )
        if rank := config.calibration_rank:
            outputs = width if config.calibrates_states else vocabulary.draft_size or vocabulary.size
            self.anchor_bias_mlp = nn.Sequential(nn.Linear(2 * width, rank), nn.SiLU(), nn.Linear(rank, outputs))

    @property
    def like(self) -> Tensor:
        return self.mask_embedding

    @property
    def width(self) -> int:
        return self.config.layer.hidden_size

    def target_widths(self) -> list[int]:
        return [self.width]

    def masks(self, node_states: Tensor) -> Tensor:
        """The rows that join, [groups, slots, width], for nodes that enter the first layer with these states."""
        if self.config.starts_from_states:
            return node_states[:, None] + self.mask_embedding.to(node_states)
        return self.mask_embedding.to(node_states).expand(len(node_states), self.config.block_size, -1)

    def calibrated(self, normed: Tensor, bonus: Tensor, shared: SharedEmbeddings) -> tuple[Tensor, Tensor | None]:
        """The head's input and a bias for its logits, once the bonus is known. `normed` is [groups, drafts, width]."""
        if not self.config.calibration_rank:
            return normed, None
        added = self.anchor_bias_mlp(torch.cat([self.embed(bonus, shared)[:, None].expand_as(normed), normed], dim=-1))
        return (normed + added, None) if self.config.calibrates_states else (normed, added)

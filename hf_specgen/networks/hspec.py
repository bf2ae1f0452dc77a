"""H-Spec (arXiv 2609.24197): Mamba and attention sublayers predict a block, and keep no cache of their own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .dspark import add_heads
from .layers import Attention, LayerConfig, Mlp, Rotary
from .mamba import Mamba, MambaConfig
from .shared_embeddings import SharedEmbeddings
from .target_attention import Context, attend_to_target
from .vocabulary import VocabularyConfig, VocabularyEnds

SUBLAYERS = ("mamba", "attention", "mlp")


@dataclass(frozen=True)
class HSpecConfig:
    layer: LayerConfig
    vocabulary: VocabularyConfig
    mamba: MambaConfig
    taps: list[int]  # indices into the target's `hidden_states`, where 0 is the embedding
    block_size: int
    mask_token: int
    pattern: list[str]  # the kind of each sublayer
    # These two have an entry for each attention sublayer.
    kv_layers: list[int]  # the layer of the target whose keys and values it reads
    windows: list[int | None]  # how many of those, if not all
    causal_windows: bool = False  # whether the slots of a sublayer with a window see only earlier slots
    shifted: bool = False  # whether a slot predicts the next token instead of its own
    markov_rank: int = 0
    markov_kind: str = "vanilla"
    confidence_inputs: int = 0

    @property
    def drafts(self) -> int:
        return self.block_size - (not self.shifted)


class HSpec(VocabularyEnds):
    config: HSpecConfig

    def __init__(self, config: HSpecConfig) -> None:
        width = config.layer.hidden_size
        super().__init__(config.vocabulary, width)
        self.config, self.rotary = config, Rotary(config.layer)
        self.fc = nn.Linear(len(config.taps) * width, width, bias=False)
        self.hidden_norm, self.norm = config.layer.norm(), config.layer.norm()
        self.seed_projs = nn.ModuleList([nn.Linear(width, math.prod(config.mamba.state_shape), bias=False)])
        self.layers: Any = nn.ModuleList(_sublayer(config, kind) for kind in config.pattern)
        add_heads(self)

    def forward(
        self, features: Tensor, tokens: Tensor, anchors: Tensor, contexts: Sequence[Context], shared: SharedEmbeddings
    ) -> Tensor:
        """The head's input, [blocks, drafts, width].

        Each block has the target's states before its anchor as `features`, and the anchor's token and position.
        """
        config, slots = self.config, torch.arange(self.config.block_size, device=anchors.device)
        states = self.embed(tokens[:, None].expand(-1, len(slots)).masked_fill(slots > 0, config.mask_token), shared)
        start = self.seed_projs[0](self.hidden_norm(self.fc(features))).unflatten(-1, config.mamba.state_shape)
        rotation = self.rotary.at(anchors[:, None] + slots, states.dtype)
        reads = zip(config.kv_layers, config.windows, strict=True)
        for kind, own in zip(config.pattern, self.layers, strict=True):
            if kind == "mamba":
                added = own.ssm(own.ssm_norm(states), start)
            elif kind == "attention":
                layer, window = next(reads)
                order = slots[:, None] >= slots if window and config.causal_windows else None
                normed = own.input_layernorm(states)
                added = attend_to_target(own.self_attn, normed, rotation, contexts, layer, window, order)
            else:
                added = own.mlp(own.mlp_norm(states))
            states = states + added
        return self.norm(states[:, -config.drafts :])


def _sublayer(config: HSpecConfig, kind: str) -> nn.Module:
    layer = config.layer
    if kind == "mamba":
        return nn.ModuleDict({"ssm_norm": layer.norm(), "ssm": Mamba(config.mamba, layer.hidden_size)})
    if kind == "attention":
        return nn.ModuleDict({"input_layernorm": layer.norm(), "self_attn": Attention(layer, layer.hidden_size)})
    return nn.ModuleDict({"mlp_norm": layer.norm(), "mlp": Mlp(layer)})

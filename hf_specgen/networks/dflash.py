"""DFlash (arXiv 2602.06036): a few layers fill a whole block of masks in one pass, reading the target's states."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .layers import Layer, LayerConfig, Rotary, attend
from .shared_embeddings import SharedEmbeddings
from .vocabulary import VocabularyConfig, VocabularyEnds


@dataclass(frozen=True)
class DFlashConfig:
    layer: LayerConfig
    vocabulary: VocabularyConfig
    taps: list[int]  # indices into the target's `hidden_states`, where 0 is the embedding
    block_size: int
    mask_token: int
    windows: list[int | None]  # for each layer, the farthest that it sees
    shifted: bool = False  # whether a slot predicts the token after its own
    windows_from_anchor: bool = False  # or else from each slot
    causal_windows: bool = False  # whether the slots of a sliding layer see only earlier slots

    @property
    def drafts(self) -> int:
        return self.block_size - (not self.shifted)


@dataclass(frozen=True)
class Blocks:
    """Some blocks in one text."""

    context: Tensor  # from `DFlash.read`
    first: int  # the position of the context's first token
    anchors: Tensor  # the position of each block
    tokens: Tensor  # the token there


class DFlash(VocabularyEnds):
    def __init__(self, config: DFlashConfig) -> None:
        width = config.layer.hidden_size
        super().__init__(config.vocabulary, width)
        self.config, self.rotary = config, Rotary(config.layer)
        self.fc = nn.Linear(len(config.taps) * width, width, bias=False)
        self.hidden_norm, self.norm = config.layer.norm(), config.layer.norm()
        self.layers: Any = nn.ModuleList(Layer(config.layer, width) for _ in config.windows)

    def read(self, features: Tensor, first: int) -> Tensor:
        """The target's joined states, [tokens, taps × width], as [layers, 2, groups, tokens, head size]."""
        context = self.hidden_norm(self.fc(features))
        rotation = self.rotary.at(torch.arange(first, first + len(context), device=context.device), context.dtype)
        return torch.stack([layer.self_attn.keys_values(context, rotation) for layer in self.layers])

    def forward(self, texts: Sequence[Blocks], shared: SharedEmbeddings) -> Tensor:
        """What the head turns into logits, for the blocks of all texts: [blocks, drafts, width]."""
        config, counts = self.config, [len(text.anchors) for text in texts]
        anchors = torch.cat([text.anchors for text in texts])
        slots = torch.arange(config.block_size, device=anchors.device)
        tokens = torch.where(slots == 0, torch.cat([text.tokens for text in texts])[:, None], config.mask_token)
        states = self.embed(tokens, shared)
        rotation = self.rotary.at(anchors[:, None] + slots, states.dtype)
        for index, (layer, window) in enumerate(zip(self.layers, config.windows, strict=True)):
            normed = layer.input_layernorm(states)
            queries = layer.self_attn.queries(normed, rotation).split(counts)
            own = layer.self_attn.keys_values(normed, rotation).split(counts, dim=2)
            parts = zip(texts, queries, own, strict=True)
            attended = torch.cat(
                [attend(q, t.context[index], kv, *self._sight(t, slots, window)) for t, q, kv in parts]
            )
            if index == len(self.layers) - 1:  # nothing reads an unshifted anchor's last state
                states, attended = states[:, -config.drafts :], attended[:, -config.drafts :]
            states = layer.finish(states, attended)
        return self.norm(states)

    def _sight(self, text: Blocks, slots: Tensor, window: int | None) -> tuple[Tensor, Tensor | None]:
        """Which of the context each slot sees, and which of its block."""
        positions = torch.arange(text.first, text.first + text.context.shape[-2], device=slots.device)
        behind = text.anchors[:, None, None] - positions
        if window is None:
            return behind > 0, None
        apart = slots[:, None] - slots
        order = apart >= 0 if self.config.causal_windows else torch.ones_like(apart, dtype=torch.bool)
        if self.config.windows_from_anchor:
            return (behind > 0) & (behind <= window), order
        return (behind > 0) & (behind + slots[:, None] <= window), order & (apart.abs() <= window)

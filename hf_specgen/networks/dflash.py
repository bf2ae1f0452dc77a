"""DFlash (arXiv 2602.06036): a few layers predict a block of masked tokens in one pass, from the target's states."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .layers import Layer, LayerConfig, Rotary, attend, positions_from
from .shared_embeddings import SharedEmbeddings
from .vocabulary import VocabularyConfig, VocabularyEnds


@dataclass(frozen=True)
class DFlashConfig:
    layer: LayerConfig
    vocabulary: VocabularyConfig
    taps: list[int]  # indices into the target's `hidden_states`, where 0 is the embedding
    block_size: int
    mask_token: int
    windows: list[int | None]  # each layer's sliding window, or None for full attention
    shifted: bool = False  # whether a slot (a position in the block) predicts the next token instead of its own
    windows_from_anchor: bool = False  # whether a window is measured from the block's first position, or from each slot
    causal_windows: bool = False  # whether the slots of a sliding layer see only earlier slots

    @property
    def drafts(self) -> int:
        return self.block_size - (not self.shifted)


@dataclass(frozen=True)
class Blocks:
    """Blocks to draft in one text. Each starts with a known token, its anchor, which is followed by mask tokens."""

    context: Tensor  # from `DFlash.read`
    first: int  # the position of the context's first token
    anchors: Tensor  # the position of each block
    tokens: Tensor  # the token at each anchor


class DFlash(VocabularyEnds):
    def __init__(self, config: DFlashConfig) -> None:
        width = config.layer.hidden_size
        super().__init__(config.vocabulary, width)
        self.config, self.rotary = config, Rotary(config.layer)
        self.fc = nn.Linear(len(config.taps) * width, width, bias=False)
        self.hidden_norm, self.norm = config.layer.norm(), config.layer.norm()
        self.layers: Any = nn.ModuleList(Layer(config.layer, width) for _ in config.windows)

    def read(self, features: Tensor, first: int | Tensor) -> Tensor:
        """The keys and values of the context, [layers, 2, groups, tokens, head size].

        `features` are the target's auxiliary hidden states, concatenated to [tokens, taps × width].
        """
        context = self.hidden_norm(self.fc(features))
        rotation = self.rotary.at(positions_from(first, context), context.dtype)
        return torch.stack([layer.self_attn.keys_values(context, rotation) for layer in self.layers])

    def forward(self, texts: Sequence[Blocks], shared: SharedEmbeddings) -> Tensor:
        """The final hidden states for the blocks of all texts, [blocks, drafts, width].

        The head turns them into logits.
        """
        counts, anchors = [len(text.anchors) for text in texts], torch.cat([text.anchors for text in texts])
        slots = torch.arange(self.config.block_size, device=anchors.device)

        def attention(layer: int, queries: Tensor, own: Tensor) -> Tensor:
            parts, window = (
                zip(texts, queries.split(counts), own.split(counts, dim=2), strict=True),
                self.config.windows[layer],
            )
            return torch.cat(
                [attend(q, t.context[layer], kv, *self._attention_masks(t, slots, window)) for t, q, kv in parts]
            )

        return self.draft(anchors, torch.cat([text.tokens for text in texts]), shared, attention)

    def draft(
        self,
        anchors: Tensor,
        tokens: Tensor,
        shared: SharedEmbeddings,
        attention: Callable[[int, Tensor, Tensor], Tensor],
    ) -> Tensor:
        """`attention` gets a layer's index, its queries, and the blocks' own keys and values, as `attend` does."""
        config, slots = self.config, torch.arange(self.config.block_size, device=anchors.device)
        states = self.embed(tokens[:, None].expand(-1, len(slots)).masked_fill(slots > 0, config.mask_token), shared)
        rotation = self.rotary.at(anchors[:, None] + slots, states.dtype)
        for index, layer in enumerate(self.layers):
            normed = layer.input_layernorm(states)
            queries, own = layer.self_attn.queries(normed, rotation), layer.self_attn.keys_values(normed, rotation)
            attended = attention(index, queries, own)
            if index == len(self.layers) - 1:  # unless the block is shifted, the anchor predicts no draft, so skip it
                states, attended = states[:, -config.drafts :], attended[:, -config.drafts :]
            states = layer.finish(states, attended)
        return self.norm(states)

    def _attention_masks(self, text: Blocks, slots: Tensor, window: int | None) -> tuple[Tensor, Tensor | None]:
        """Two attention masks for the slots: one over the context, and one over their own block (None allows all)."""
        positions = torch.arange(text.first, text.first + text.context.shape[-2], device=slots.device)
        behind = text.anchors[:, None, None] - positions
        if window is None:
            return behind > 0, None
        reach = behind if self.config.windows_from_anchor else behind + slots[:, None]
        return (behind > 0) & (reach <= window), self.block_mask(slots, window)

    def block_mask(self, slots: Tensor, window: int) -> Tensor:
        """Which slots of its own block each slot of a sliding layer sees."""
        apart = slots[:, None] - slots
        order = apart >= 0 if self.config.causal_windows else torch.ones_like(apart, dtype=torch.bool)
        return order if self.config.windows_from_anchor else order & (apart.abs() <= window)

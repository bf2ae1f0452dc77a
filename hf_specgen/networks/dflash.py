"""DFlash (arXiv 2602.06036): a few layers predict a block of masked tokens in one pass, from the target's states."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .dflash2 import CandidateSelector, ConvolvingLayer
from .dspark import add_heads
from .layers import GemmaLayer, Layer, LayerConfig, Rotary, attend, positions_from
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
    causal_full: bool = False  # the same for the other layers
    own_mask: bool = False  # whether the mask has an embedding of its own, in place of `mask_token`'s
    # DFlash 2 has these.
    conv_size: int = 0
    conv_group: int = 0  # channels that share what a slot adds to a kernel
    selector_rank: int = 0
    selector_top_k: int = 0
    # DSpark has these.
    markov_rank: int = 0
    markov_kind: str = "vanilla"
    confidence_inputs: int = 0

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
    config: DFlashConfig

    def __init__(self, config: DFlashConfig) -> None:
        width = config.layer.hidden_size
        super().__init__(config.vocabulary, width)
        self.config, self.rotary = config, Rotary(config.layer)
        self.fc = nn.Linear(len(config.taps) * width, width, bias=False)
        self.hidden_norm, self.norm = config.layer.norm(), config.layer.norm()
        self.layers: Any = nn.ModuleList(_layer(config) for _ in config.windows)
        size = config.vocabulary.size
        if config.own_mask:
            self.mask_embedding = nn.Parameter(torch.zeros(width))
        if config.selector_rank:
            self.candidate_selector = CandidateSelector(size, width, config.selector_rank, config.selector_top_k)
        add_heads(self)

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
        if config.own_mask:
            states = states.where(slots[:, None] == 0, self.mask_embedding)
        rotation = self.rotary.at(anchors[:, None] + slots, states.dtype)

        def attend_in(index: int, normed: Tensor) -> Tensor:
            own = self.layers[index].self_attn
            return attention(index, own.queries(normed, rotation), own.keys_values(normed, rotation))

        for index, layer in enumerate(self.layers):
            if config.conv_size:
                states = layer(states, partial(attend_in, index))
                continue
            attended = attend_in(index, layer.input_layernorm(states))
            if index == len(self.layers) - 1:  # unless the block is shifted, the anchor predicts no draft, so skip it
                states, attended = states[:, -config.drafts :], attended[:, -config.drafts :]
            states = layer.finish(states, attended)
        return self.norm(states[:, -config.drafts :])

    def _attention_masks(self, text: Blocks, slots: Tensor, window: int | None) -> tuple[Tensor, Tensor | None]:
        """Two attention masks for the slots: one over the context, and one over their own block (None allows all)."""
        positions = torch.arange(text.first, text.first + text.context.shape[-2], device=slots.device)
        behind = text.anchors[:, None, None] - positions
        if window is None:
            return behind > 0, self.block_mask(slots, None) if self.config.causal_full else None
        reach = behind if self.config.windows_from_anchor else behind + slots[:, None]
        return (behind > 0) & (reach <= window), self.block_mask(slots, window)

    def block_mask(self, slots: Tensor, window: int | None) -> Tensor:
        """Which slots of its own block each slot sees, in a layer with this window."""
        config, apart = self.config, slots[:, None] - slots
        is_causal = config.causal_full if window is None else config.causal_windows
        order = apart >= 0 if is_causal else torch.ones_like(apart, dtype=torch.bool)
        return order if window is None or config.windows_from_anchor else order & (apart.abs() <= window)


def _layer(config: DFlashConfig) -> Layer:
    if config.conv_size:
        return ConvolvingLayer(config.layer, config.conv_size, config.conv_group)
    return (GemmaLayer if config.layer.is_gemma else Layer)(config.layer, config.layer.hidden_size)

"""The embedding and the output head of a drafting network. The head may cover only part of the target's vocabulary."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .shared_embeddings import SharedEmbeddings, linear_of


@dataclass(frozen=True)
class VocabularyConfig:
    size: int  # the target's vocabulary size
    draft_size: int | None = None  # the number of tokens that the head covers, or None for all
    own_embedding: bool = False
    own_head: bool = False
    scaled_embedding: bool = False  # whether a shared embedding is scaled as the target scales it
    biased_head: bool = False  # whether a shared head keeps any bias that the target has
    embedding_scale: float = 1.0  # a further factor, also for an embedding of its own
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits are squashed to this size, by tanh


class VocabularyEnds(nn.Module):
    """Base class of the drafting networks. It uses the target's embedding or head if the checkpoint has none."""

    config: Any
    fc: nn.Linear  # takes in the target's hidden states
    d2t: Tensor  # the target's id of draft token i is i + d2t[i]

    def __init__(self, vocabulary: VocabularyConfig, width: int) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        if vocabulary.own_embedding:
            self.embed_tokens = nn.Embedding(vocabulary.size, width)
        if vocabulary.own_head:
            self.lm_head = nn.Linear(width, vocabulary.draft_size or vocabulary.size, bias=False)
        if vocabulary.draft_size is not None:
            self.d2t = nn.Buffer(torch.zeros(vocabulary.draft_size, dtype=torch.int64))

    @property
    def like(self) -> Tensor:
        """A weight that shows the network's dtype and device."""
        return self.fc.weight

    @property
    def width(self) -> int:
        return self.fc.out_features

    def draft_tokens(self) -> Tensor | None:
        """The target's id for each logit, or None if they are the same."""
        if self.vocabulary.draft_size is None:
            return None
        return self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)

    def target_widths(self) -> list[int]:
        """The target's hidden size must equal each of these."""
        shares = not (self.vocabulary.own_embedding and self.vocabulary.own_head)
        return [self.fc.in_features // len(self.config.taps), *[self.fc.out_features] * shares]

    def embed(self, tokens: Tensor, shared: SharedEmbeddings) -> Tensor:
        own, scale = self.vocabulary.own_embedding, self.vocabulary.embedding_scale
        rows = look_up(self.embed_tokens.weight if own else shared.embedding, tokens)
        scale *= shared.embedding_scale if self.vocabulary.scaled_embedding and not own else 1.0
        return (rows if scale == 1 else rows * scale).to(self.like)

    def logits(self, states: Tensor, head: Any) -> Tensor:
        """`head` is the result of `head`, or a view of it."""
        logits, scale, cap = head(states.to(head.weight)), self.vocabulary.logit_scale, self.vocabulary.logit_cap
        logits = logits if scale == 1 else logits * scale
        return logits if cap is None else (logits / cap).tanh() * cap

    def head(self, shared: SharedEmbeddings) -> nn.Linear:
        if self.vocabulary.own_head:
            return self.lm_head
        if (tokens := self.draft_tokens()) is None:
            return shared.head if self.vocabulary.biased_head else linear_of(shared.head.weight)
        return linear_of(shared.head.weight.detach()[tokens.to(shared.head.weight.device)])


def look_up(table: Tensor, tokens: Tensor) -> Tensor:
    """Embeds tokens, clamping ids that are out of range.

    Prompts can hold placeholder ids without an embedding, and a wrong embedding only makes the drafts worse.
    """
    return table[tokens.to(table.device).clamp(0, len(table) - 1)]

"""The embedding and the output head of a drafting network. The head may cover only part of the target's vocabulary."""

from dataclasses import dataclass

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


class VocabularyEnds(nn.Module):
    """Base class of the drafting networks. It uses the target's embedding or head if the checkpoint has none."""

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

    def draft_tokens(self) -> Tensor | None:
        """The target's id for each logit, or None if they are the same."""
        if self.vocabulary.draft_size is None:
            return None
        return self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)

    def embed(self, tokens: Tensor, shared: SharedEmbeddings) -> Tensor:
        if self.vocabulary.own_embedding:
            return look_up(self.embed_tokens.weight, tokens)
        rows, like = look_up(shared.embedding, tokens), next(self.parameters())
        return (rows * shared.embedding_scale if self.vocabulary.scaled_embedding else rows).to(like)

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

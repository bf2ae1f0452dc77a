"""A drafting network's predictions, over a vocabulary that may be smaller than the target's."""

from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from ...core.top_k import TopK, exact_top_k_of
from ..base import DraftOutput


@dataclass
class NetworkOutput(DraftOutput):
    logits: Tensor  # [paths, draft vocabulary]
    hidden_states: Tensor
    tokens: Tensor | None  # the target's token for each logit, if the draft vocabulary is smaller
    target_size: int
    confidence: Tensor | None = None  # [paths, 1]: a factor for their probabilities

    def top_k(self, count: int) -> list[TopK]:
        found = exact_top_k_of(self.logits, count, self.tokens)
        if self.confidence is None:
            return found
        factors = self.confidence[:, 0].nan_to_num().tolist()
        return [
            (tokens, tuple(factor * one for one in own)) for (tokens, own), factor in zip(found, factors, strict=True)
        ]

    def split(self, sizes: list[int]) -> list["DraftOutput"]:
        """One for each of the sequences that shared a step."""
        known: dict[int, list[TopK]] = {}
        return [_Part(self, slice(end - size, end), known) for size, end in zip(sizes, accumulate(sizes), strict=True)]

    def target_logits(self) -> Tensor:
        if self.tokens is None:
            return self.logits
        logits = self.logits.new_full((len(self.logits), self.target_size), -torch.inf)
        return logits.index_copy_(1, self.tokens.to(logits.device), self.logits)


class _Part(DraftOutput):
    """The likeliest tokens are fetched from the device once, for all parts."""

    def __init__(self, whole: NetworkOutput, rows: slice, known: dict[int, list[TopK]]) -> None:
        self._whole, self._rows, self._known, self.hidden_states = whole, rows, known, whole.hidden_states[rows]

    def top_k(self, count: int) -> list[TopK]:
        if count not in self._known:
            self._known[count] = self._whole.top_k(count)
        return self._known[count][self._rows]

    def target_logits(self) -> Tensor:
        return replace(self._whole, logits=self._whole.logits[self._rows]).target_logits()

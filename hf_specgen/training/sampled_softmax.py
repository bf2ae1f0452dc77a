"""A softmax over a sample of the vocabulary, since the full softmax would cost more than the network itself."""

import torch
from torch import Tensor

ALWAYS_SCORED, RANDOM_TOKENS = 256, 512


class SampledSoftmax:
    def __init__(self, counts: Tensor, most: int | None = None) -> None:
        """Covers the `most` commonest tokens.

        Ties go to the lower id, because tokenizers number common tokens first.
        """
        order = counts.argsort(descending=True, stable=True)[:most]
        self.covered = torch.zeros(len(counts), dtype=torch.bool).index_fill_(0, order, True)
        self._always = order[:ALWAYS_SCORED]

    def draw(self, needed: Tensor) -> tuple[Tensor, Tensor]:
        """The sampled tokens, sorted, and an offset for each logit: the log of how many tokens it represents."""
        stands_for = torch.zeros(len(self.covered))
        stands_for[torch.cat([needed.flatten(), self._always])] = 1
        rest = (self.covered & (stands_for == 0)).nonzero()[:, 0]
        count = RANDOM_TOKENS + (len(rest) - int(self.covered.sum())) % 256  # a round total, as in padding.py
        stands_for[rest[torch.randperm(len(rest))[:count]]] = max(len(rest) / count, 1)
        tokens = (stands_for * self.covered).nonzero()[:, 0]
        return tokens, stands_for[tokens].log()

"""The cross-entropy between the target's predictions and a network's."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..runner.exits import Exits
from .sampled_softmax import SampledSoftmax
from .shards import Shard


class Lesson(NamedTuple):
    """What the target teaches on one text."""

    tokens: Tensor  # that are scored
    offsets: Tensor
    head: Tensor  # their rows
    wanted_rows: Tensor  # for each position, the mean row under the target's probabilities
    wanted_offsets: Tensor

    def losses(self, states: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The cross-entropy of each state at its position of `rows`, and its logits with their offsets."""
        logits = torch.nn.functional.linear(states, self.head.to(states), self.offsets.to(states)).float()
        expected = (states * self.wanted_rows[rows]).sum(dim=-1) + self.wanted_offsets[rows]
        return logits.logsumexp(dim=-1) - expected, logits


class Distillation:
    def __init__(self, exits: Exits, counts: Tensor, most: int | None = None, temperature: float = 1.0) -> None:
        """It covers the `most` commonest tokens, by their `counts`."""
        self._exits, self._softmax, self._temperature = exits, SampledSoftmax(counts, most), temperature
        self.tokens = self._softmax.covered.nonzero()[:, 0].to(exits.device)

    @torch.no_grad()
    def teach(self, teacher: Shard) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens to score, an offset for each one's logit, and the target's probabilities at each position."""
        if self.tokens.is_cpu:
            tokens, offsets = self._softmax.draw(teacher["likely"])
        else:  # a GPU scores them all, since it would have to wait for a sample
            tokens, offsets = self.tokens, self.tokens.new_zeros(len(self.tokens), dtype=torch.float32)
        return tokens, offsets, (self._exits.logits(teacher["last"], tokens) / self._temperature + offsets).softmax(-1)

    def of_states(self, states: Tensor, head: Tensor, teacher: Shard, rows: Tensor) -> Tensor:
        """A loss for each of the `states`, whose logits are `states @ head.T`, against the teacher's `rows`."""
        return self.lesson(head, teacher).losses(states, rows)[0]

    def lesson(self, head: Tensor, teacher: Shard) -> "Lesson":
        tokens, offsets, wanted = self.teach(teacher)
        # The softmax ignores what all rows share, and 16 bits would lose the rest beside it.
        head = (head := head[tokens].float()) - head.mean(dim=0)
        # The sum over the wanted tokens is taken once for a position, however many drafts predict it.
        return Lesson(tokens, offsets, head, wanted @ head, (wanted * offsets).sum(dim=-1))


def divergence(wanted: Tensor, logits: Tensor) -> Tensor:
    """The KL divergence at each position."""
    return (torch.xlogy(wanted, wanted) - wanted * logits.log_softmax(dim=-1)).sum(dim=-1)

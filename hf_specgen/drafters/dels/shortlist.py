"""The local head reorders only DFlash's likeliest tokens. Together they keep the probability that DFlash gave them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from ...core.top_k import TopK, as_top_k, largest
from ..base import DraftOutput
from ..network.output import NetworkOutput

SHORTLIST = 32


class Shortlist(NamedTuple):
    """Each tensor has one row for each slot or node."""

    logits: Tensor
    places: Tensor  # in the draft vocabulary
    share: Tensor  # of the probability, [rows, 1]

    @classmethod
    def of(cls, logits: Tensor) -> "Shortlist":
        values, places = largest(logits, SHORTLIST)
        return cls(values, places, (values.logsumexp(-1, keepdim=True) - logits.logsumexp(-1, keepdim=True)).exp())

    def put_into(self, logits: Tensor, fused: Tensor) -> Tensor:
        """The logits of the whole vocabulary, where `fused` are the new scores of the listed tokens."""
        return logits.scatter(1, self.places, fused.log_softmax(dim=-1) + self.logits.logsumexp(dim=-1, keepdim=True))


@dataclass
class FusedStep:
    """One step of the head, for the nodes of all sequences."""

    listed: Shortlist
    fused: Tensor
    tokens: Tensor | None  # the target's token for each place

    @cached_property
    def top_k(self) -> list[TopK]:
        probabilities, order = (self.fused.softmax(dim=-1) * self.listed.share).sort(descending=True)
        places = self.listed.places.gather(1, order)
        return as_top_k(places if self.tokens is None else self.tokens[places], probabilities)


class FusedOutput(DraftOutput):
    """One sequence's part of a step. `block` is DFlash's own output, with one row for each depth."""

    def __init__(self, step: FusedStep, rows: slice, block: NetworkOutput, depths: list[int]) -> None:
        self._step, self._rows, self._block, self._depths = step, rows, block, depths

    @property
    def hidden_states(self) -> Tensor:  # type: ignore[override]
        return self._block.hidden_states[self._depths]

    def top_k(self, count: int) -> list[TopK]:
        return [(tokens[:count], shares[:count]) for tokens, shares in self._step.top_k[self._rows]]

    def target_logits(self) -> Tensor:
        listed = Shortlist(*(one[self._rows] for one in self._step.listed))
        logits = listed.put_into(self._block.logits[self._depths], self._step.fused[self._rows])
        return replace(self._block, logits=logits).target_logits()

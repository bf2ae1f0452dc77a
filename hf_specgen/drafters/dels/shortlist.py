"""The local head reorders only DFlash's likeliest tokens. Together they keep the probability that DFlash gave them."""

from dataclasses import replace
from functools import cached_property
from operator import itemgetter

import torch
from torch import Tensor

from ...core.top_k import TopK, largest
from ..base import DraftOutput
from ..network.output import NetworkOutput

SHORTLIST = 32


def shortlist_of(logits: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the listed tokens' logits and their places in the draft vocabulary."""
    return largest(logits, SHORTLIST)


def put_into(logits: Tensor, places: Tensor, fused: Tensor) -> Tensor:
    """The logits of the whole vocabulary, where `fused` are the new scores of the listed tokens."""
    return logits.scatter(1, places, fused.log_softmax(-1) + logits.gather(1, places).logsumexp(-1, keepdim=True))


class Shortlists:
    """Those of one round, for all sequences. Each tensor is [depth, sequence, ...]."""

    def __init__(self, blocks: list[NetworkOutput]) -> None:
        self.blocks, logits = blocks, torch.stack([block.logits for block in blocks], dim=1)
        self.logits, self.places = (one.unflatten(0, logits.shape[:2]) for one in shortlist_of(logits.flatten(0, 1)))
        self.shares = logits.softmax(dim=-1).gather(2, self.places).sum(dim=-1).nan_to_num().tolist()
        self.tokens = (self.places if blocks[0].tokens is None else blocks[0].tokens[self.places]).tolist()


class FusedStep:
    """The scores after the nodes of one depth. `owners` says which sequence each node is in."""

    def __init__(self, lists: Shortlists, depth: int, owners: list[int], scores: Tensor) -> None:
        self.lists, self.depth, self.owners, self.scores = lists, depth, owners, scores

    @cached_property
    def probabilities(self) -> list[list[float]]:
        return self.scores.softmax(dim=-1).nan_to_num().tolist()

    def top_k(self, node: int, count: int) -> TopK:
        tokens, share = (one[self.depth][self.owners[node]] for one in (self.lists.tokens, self.lists.shares))
        best = sorted(zip(tokens, self.probabilities[node], strict=True), key=itemgetter(1), reverse=True)[:count]
        return tuple([token for token, _ in best]), tuple([share * probability for _, probability in best])


class FusedOutput(DraftOutput):
    """One sequence's nodes, each given by its step and its number in that step."""

    def __init__(self, nodes: list[tuple[FusedStep, int]]) -> None:
        self._nodes, self._depths = nodes, [step.depth for step, _ in nodes]
        self._lists, self._owner = nodes[0][0].lists, nodes[0][0].owners[nodes[0][1]]

    @property
    def hidden_states(self) -> Tensor:  # type: ignore[override]
        return self._lists.blocks[self._owner].hidden_states[self._depths]

    def top_k(self, count: int) -> list[TopK]:
        return [step.top_k(node, count) for step, node in self._nodes]

    def target_logits(self) -> Tensor:
        block, fused = self._lists.blocks[self._owner], torch.stack([step.scores[node] for step, node in self._nodes])
        logits = put_into(block.logits[self._depths], self._lists.places[self._depths, self._owner], fused)
        return replace(block, logits=logits).target_logits()

"""Drafting ahead: while a draft is verified, the drafter guesses the outcome and drafts what would follow it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Literal

from ...core.stats import Waits
from ...core.tree import TokenPath, Tree
from .messages import Ask
from .proposer import RemoteProposer, RemoteState
from .times import Times

RETRY_ROUNDS = 16  # in ordinary rounds, one in so many drafts ahead, to keep its figures fresh
# A miss means a plain step in parallel rounds, and a wait for a fresh draft in mixed ones. Ordinary ones always wait.
Kind = Literal["parallel", "mixed", "ordinary"]


def rates(times: Times, depth: int, sequences: int) -> dict[Kind, float]:
    """The tokens a second that each kind of round would give each sequence."""
    tokens, drafting, verifying = times.tokens(depth), times.drafting(depth), max(times.verifying.value, 1e-6)
    overlapped = max(verifying, times.drafting(depth, is_ahead=True))
    hit, hit_after_plain = times.hits[True].value, times.hits[False].value
    drafted = hit_after_plain / (hit_after_plain + 1 - hit)  # the share of parallel rounds that have a draft
    return {
        "mixed": tokens / (overlapped + (1 - hit**sequences) * drafting),
        "ordinary": tokens / (verifying + drafting),
        "parallel": (1 + drafted * (tokens - 1)) / overlapped,
    }


class AheadProposer(RemoteProposer, ABC):
    _rounds = 0

    @abstractmethod
    def fan_out(self, drafts: int) -> tuple[int, ...]:
        """How many bonus tokens to guess if 0, 1, 2, ... of so many drafts are accepted."""

    def _kind(self, sequences: int) -> str:
        if self.drafter.mode != "auto":
            return self.drafter.mode
        found = rates(self.times, self.drafter.depth(), sequences)
        return max(found, key=found.__getitem__)

    def waits_for(self, missing: int, sequences: int) -> bool:
        return self._kind(sequences) != "parallel"

    def was_asked_ahead(self, state: RemoteState) -> bool:
        return state.ask is not None and bool(state.ask.fan_out) and state.ask.length == state.last_length

    def count_hits(self, states: list[RemoteState]) -> None:
        for state in states:
            self.times.hits[bool(state.ask and state.ask.under_test)].add(state.draft is not None, 1)

    def submit(self, trees: Mapping[int, Tree]) -> Waits:
        self._rounds += 1
        is_retry = self.drafter.mode == "auto" and self._rounds % RETRY_ROUNDS == 0
        # A drafter that is still at work would fall further behind with every ask.
        if self.drafted and not self.is_busy and (is_retry or self._kind(len(self.drafted)) != "ordinary"):
            chains = {self.states[key]: _as_chain(trees[key]) for key in self.drafted}
            self.send({state: self.ask_ahead(state, chain) for state, chain in chains.items() if chain is not None})
        return super().submit(trees)

    def ask_ahead(self, state: RemoteState, under_test: TokenPath) -> Ask:
        return self.ask(state, under_test, self.fan_out(len(under_test)))


def _as_chain(tree: Tree) -> TokenPath | None:
    return tuple(tree.tokens[1:]) if tree.depths[-1] == len(tree) - 1 else None

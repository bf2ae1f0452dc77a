"""The blocks of one sequence in one round, and where further ones should grow."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.draft_budget import DraftBudget
from ...core.top_k import NO_TOKENS, TopK
from ...core.tree import TokenPath
from ..base import DraftOutput
from ..network.output import NetworkOutput

MOST_STARTS = 10
TYPICAL_CHILD = 0.5  # the probability of a node's likeliest child, before its block has run


class Slot(NamedTuple):
    """The prediction after one path."""

    output: NetworkOutput
    row: int  # in `output`
    top_k: TopK  # as many candidates as the rank head allows
    sees: tuple[int, ...]  # the slots of this round that lead to it, by their number; the last is itself
    chance: float  # that its path is accepted


class Blocks:
    """A slot assumes that the slots before it were right, so a block predicts along its own first choices only."""

    def __init__(self) -> None:
        self.slots: dict[TokenPath, Slot] = {}
        self.states: list[Tensor] = []  # of each slot, before the last norm
        self.keys_values = torch.empty(0)  # [layers, 2, groups, slots, head size]

    def add(self, path: TokenPath, output: NetworkOutput, first_row: int, choices: list[tuple[TopK, int]]) -> None:
        """A block that starts after `path`. Each slot has its likeliest tokens, and how many of them are candidates."""
        sees, chance = ((), 1.0) if not path else self._leading_to(path)
        first = len(self.states) - len(choices)
        for index, ((tokens, shares), count) in enumerate(choices):
            sees = (*sees, first + index)
            self.slots[path] = Slot(output, first_row + index, (tokens[:count], shares[:count]), sees, chance)
            path, chance = (*path, tokens[0]), chance * shares[0] * (count > 0)

    def _leading_to(self, path: TokenPath) -> tuple[tuple[int, ...], float]:
        parent = self.slots[path[:-1]]
        return parent.sees, parent.chance * dict(zip(*parent.top_k, strict=True)).get(path[-1], 0.0)

    def starts(self, budget: DraftBudget, max_depth: int) -> dict[TokenPath, float]:
        """The candidates whose children would probably enter the tree, with the tokens that each would gain."""
        nodes = [
            (slot.chance * share, (*path, token))
            for path, slot in self.slots.items()
            for token, share in zip(*(one[: None if budget.branches else 1] for one in slot.top_k), strict=True)
        ]
        nodes.sort(reverse=True)
        count = len(budget.min_probs)
        least = max(min(budget.min_probs), nodes[count - 1][0] if len(nodes) >= count else 0.0)
        gains = {
            path: gain
            for chance, path in nodes[:count]
            if (gain := chance * TYPICAL_CHILD - least) > 0
            and path not in self.slots
            and len(path) < min(max_depth, budget.depth)
            and path[-1] not in budget.end_tokens
        }
        return dict(list(gains.items())[:MOST_STARTS])

    def after(self, paths: list[TokenPath]) -> DraftOutput:
        """A path that no block follows has no candidates."""
        unknown = self.slots[()]._replace(top_k=NO_TOKENS)
        return _SlotsOutput([self.slots.get(path, unknown) for path in paths])


class _SlotsOutput(DraftOutput):
    def __init__(self, slots: list[Slot]) -> None:
        self._slots = slots

    @property
    def hidden_states(self) -> Tensor:  # type: ignore[override]
        return torch.stack([slot.output.hidden_states[slot.row] for slot in self._slots])

    def top_k(self, count: int) -> list[TopK]:
        return [slot.top_k for slot in self._slots]

    def target_logits(self) -> Tensor:
        logits = torch.stack([slot.output.logits[slot.row] for slot in self._slots])
        return replace(self._slots[0].output, logits=logits).target_logits()

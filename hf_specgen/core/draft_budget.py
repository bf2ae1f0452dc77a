"""The limits within which a drafter builds one tree."""

from collections.abc import Sequence
from dataclasses import dataclass

from .tree import MAX_NODES


@dataclass(frozen=True)
class DraftBudget:
    """Costs are counted in tokens: those that the same time would yield at the current speed."""

    min_probs: Sequence[float]  # the n-th likeliest draft is worth scoring only above the n-th of these
    depth: int
    branches: bool = True
    end_tokens: frozenset[int] = frozenset()  # nothing is drafted after these
    tokens_per_second: float = 0.0  # what a second of drafting costs; 0 if the user fixed the budget
    tree_costs: Sequence[float] = ()  # of scoring a tree of 1, 2, ... nodes; empty if the user fixed the budget

    @classmethod
    def fixed(cls, nodes: int, depth: int = MAX_NODES, branches: bool = True) -> "DraftBudget":
        return cls([0.0] * (nodes - 1), depth, branches)

    @property
    def max_nodes(self) -> int:
        return len(self.min_probs) + 1

    @property
    def chain_length(self) -> int:
        return min(len(self.min_probs), self.depth)

    def is_worth(self, expected_tokens: float, seconds: float) -> bool:
        """Whether one more drafting step is worth its time. Every drafter asks it here."""
        return expected_tokens > self.tokens_per_second * seconds

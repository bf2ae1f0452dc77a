"""The limits within which a drafter builds one tree."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from .tree import MAX_NODES, TokenPath

Candidates = Iterable[tuple[int, float]]  # tokens, with the probability that each is accepted if its parent is


class Guide(Protocol):
    """What is known of a sequence's next tokens without its drafter: text that it copies, and its grammar."""

    @property
    def sure_length(self) -> int:
        """How many tokens after the root are `sure`. Only the first few dozen are counted."""

    def covers(self, path: TokenPath) -> bool:
        """Whether it knows anything about the token after this path."""

    def sure(self, path: TokenPath) -> Candidates | None:
        """The candidates after this path, if they are so likely that the drafter need not be asked."""

    def merged(self, path: TokenPath, own: Candidates) -> Candidates:
        """The drafter's own candidates, without banned ones, and with those that the guide has."""


@dataclass(frozen=True)
class DraftBudget:
    """Costs are counted in tokens: those that the same time would yield at the current speed."""

    min_probs: Sequence[float]  # the n-th likeliest draft is worth scoring only above the n-th of these
    depth: int
    branches: bool = True
    end_tokens: frozenset[int] = frozenset()  # nothing is drafted after these
    tokens_per_second: float = 0.0  # what a second of drafting costs; 0 if the user fixed the budget
    tree_costs: Sequence[float] = ()  # of scoring a tree of 1, 2, ... nodes; empty if the user fixed the budget
    guide: Guide | None = None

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

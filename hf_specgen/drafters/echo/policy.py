"""Estimates what one more step of ECHO's inner loop would gain and cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from ...core.draft_budget import DraftBudget
from ...utils.pickles import restore_attributes

PRIOR_GAIN = 0.5


@dataclass
class InnerLoopPolicy:
    relative_cost: float  # a step's time over that of a whole pass of the same size
    gain: float = PRIOR_GAIN  # accepted tokens that a step adds, for each unit of probability that it explores

    __setstate__ = restore_attributes

    def best_width(self, probabilities: Sequence[float], budget: DraftBudget) -> int:
        """How many of the unexplored nodes, likeliest first, to explore. 0 if no step is worth its time."""
        steps = [
            (self.gain * explored, self.relative_cost * cost)
            for explored, cost in zip(accumulate(probabilities), budget.tree_costs, strict=False)
        ]
        best = max(steps, key=lambda step: step[0] - step[1], default=(0.0, 0.0))
        return steps.index(best) + 1 if budget.is_worth(best[0], best[1] / budget.tokens_per_second) else 0

    def learn(self, explored: float, gained: float, relative_cost: float) -> None:
        self.gain += (gained - self.gain * explored) / max(8.0, explored)
        # The limit keeps one pause of the process from ruling out all later steps.
        self.relative_cost += (min(relative_cost, 2 * self.relative_cost) - self.relative_cost) / 4

    def drift(self) -> None:
        """The estimate of the gain drifts back to its prior, so an inner loop that has stopped is tried again."""
        self.gain += max(PRIOR_GAIN - self.gain, 0.0) / 1024

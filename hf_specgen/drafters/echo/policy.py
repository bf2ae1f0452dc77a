"""Whether one more step of the inner loop is worth its time, and how wide it should be."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

HOPE = 0.5


@dataclass
class InnerLoopPolicy:
    """A step is expected to add `lift` tokens for each unit of chance that it explores."""

    share: float  # a step's time over that of a whole pass of the same width
    lift: float = HOPE

    def best_width(self, chances: Sequence[float], prices: Sequence[float]) -> int:
        """`chances` are of the unexplored nodes, likeliest first. 0 means that no step pays."""
        profits = [
            self.lift * explored - self.share * price
            for explored, price in zip(accumulate(chances), prices, strict=False)
        ]
        best = max(profits, default=0.0)
        return profits.index(best) + 1 if best > 0 else 0

    def learn(self, explored: float, gained: float, share: float) -> None:
        self.lift += (gained - self.lift * explored) / max(8.0, explored)
        self.share += (min(share, 2 * self.share) - self.share) / 4  # one stall must not end all steps

    def rest(self) -> None:
        """Hope returns slowly, so that an inner loop that has stopped is tried again."""
        self.lift += max(HOPE - self.lift, 0.0) / 1024

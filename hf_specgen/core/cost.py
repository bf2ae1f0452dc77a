"""What a pass of a model costs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

DEFAULT_MAX_NODES = 64  # the most that are chosen, unless larger passes were worth timing


@dataclass(frozen=True)
class PassCost:
    """Measured seconds for one pass of a model."""

    sizes: list[int]
    seconds: list[float]  # for each size, with almost no context
    per_context: float  # more for each cached token of each row
    per_pair: float  # more again for each pair of a cached token and a draft node

    @classmethod
    def is_valid(cls, stored: Any) -> bool:
        cost = cls(**stored)
        return len(cost.sizes) == len(cost.seconds) > 1 and min(cost.seconds) > 0 <= min(
            cost.per_context, cost.per_pair
        )

    def in_steps(self, widths: Sequence[int]) -> "PassCost":
        """Where each pass is filled up to the next of these widths."""
        timed = dict(zip(self.sizes, self.seconds, strict=True))
        sizes = sorted({*self.sizes, *(width + 1 for width in widths if width < self.sizes[-1])})
        filled = [min(min(width for width in widths if width >= size), self.sizes[-1]) for size in sizes]
        return replace(self, sizes=sizes, seconds=[timed[size] for size in filled])

    def of_widths(self, most: int, rows: int, context: int) -> NDArray[np.float64]:
        """Seconds for 1 to `most` nodes in each of `rows` rows."""
        drafts = np.arange(most)
        tokens = (drafts + 1) * rows
        anchor = max(0, len(self.sizes) - 3)
        slope = (self.seconds[-1] - self.seconds[anchor]) / (self.sizes[-1] - self.sizes[anchor])
        base = np.interp(tokens, self.sizes, self.seconds) + slope * np.maximum(tokens - self.sizes[-1], 0)
        return base + rows * context * (self.per_context + self.per_pair * drafts)

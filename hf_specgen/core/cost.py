"""What a pass of a model costs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

DEFAULT_MAX_NODES = 64  # the largest tree that is chosen, unless larger passes were cheap enough to be timed


@dataclass(frozen=True)
class PassCost:
    """Measured seconds for one pass of a model."""

    sizes: list[int]  # tokens in the pass
    seconds: list[float]  # for each size, with almost no context
    per_context: float  # added for each cached token of each sequence
    per_pair: float  # added for each pair of a draft token and a cached token that it attends to

    @classmethod
    def is_valid(cls, stored: Any) -> bool:
        cost = cls(**stored)
        return len(cost.sizes) == len(cost.seconds) > 1 and min(cost.seconds) > 0 <= min(
            cost.per_context, cost.per_pair
        )

    def padded_to(self, widths: Sequence[int]) -> "PassCost":
        """The cost when each pass is padded to the next of these widths."""
        sizes = sorted({*self.sizes, *(width + more for width in widths if width < self.sizes[-1] for more in (0, 1))})
        padded = [min(min(width for width in widths if width >= size), self.sizes[-1]) for size in sizes]
        return replace(self, sizes=sizes, seconds=np.interp(padded, self.sizes, self.seconds).tolist())

    def of_tokens(self, tokens: Any) -> Any:
        """Seconds for a pass of so many tokens, or for each of an array. Past the timed sizes they grow linearly."""
        anchor = max(0, len(self.sizes) - 3)
        slope = (self.seconds[-1] - self.seconds[anchor]) / (self.sizes[-1] - self.sizes[anchor])
        return np.interp(tokens, self.sizes, self.seconds) + slope * np.maximum(tokens - self.sizes[-1], 0)

    def by_drafts(self, most: int, rows: int, context: float) -> NDArray[np.float64]:
        """Seconds for a pass of `rows` roots and 0 to `most` drafts in all. `context` is the rows' mean length."""
        drafts = np.arange(most + 1)
        return self.of_tokens(rows + drafts) + context * (rows * self.per_context + drafts * self.per_pair)

"""What recent trees from the device were worth. A tree's size and depth must be chosen before it is built."""

from statistics import median

import numpy as np
from numpy.typing import NDArray

from ...core.tree import MAX_NODES, Tree

PRIOR = 0.6 / np.arange(1, MAX_NODES) ** 0.9  # the probability that the n-th likeliest draft is accepted
RATE, FADE = 1 / 8, 1 - 1 / 64


class TreeRates:
    """Threads share it without a lock: each field is replaced whole, so at worst an update is lost."""

    def __init__(self) -> None:
        self._chances = PRIOR  # as the drafter gave them
        self._hits = (0.0, 0.0)  # accepted drafts, and those that the drafter expected
        self._steps = (0.0, 0.0)  # steps down the accepted path, and the steps that were on offer
        self._step_seconds: tuple[float, ...] = ()

    def chances(self, drafts: int) -> list[float]:
        return np.minimum(self._chances[:drafts] * (self._hits[0] + 1) / (self._hits[1] + 1), 0.99).tolist()

    @property
    def step_acceptance(self) -> float:
        """How often the accepted path goes one level deeper."""
        return (self._steps[0] + 1.4) / (self._steps[1] + 2)

    @property
    def step_seconds(self) -> float | None:
        return median(self._step_seconds) if len(self._step_seconds) > 2 else None

    def fade(self) -> None:
        """Called in every round, so that without news the estimates return to their priors, and drafts are tried."""
        self._hits, self._steps = ((FADE * one[0], FADE * one[1]) for one in (self._hits, self._steps))
        self._chances = PRIOR + FADE**0.25 * (self._chances - PRIOR)

    def learn_chances(self, chances: NDArray[np.float32]) -> None:
        """From the drafts of one round, whether they were scored or not."""
        known, new = self._chances, np.zeros_like(self._chances)
        new[: len(chances)] = chances
        self._chances = known + RATE * (new - known)

    def learn_path(self, tree: Tree, path: list[int]) -> None:
        accepted = len(path) - 1
        self._hits = (self._hits[0] + accepted, self._hits[1] + sum(tree.chances) - 1)
        self._steps = (self._steps[0] + accepted, self._steps[1] + min(accepted + 1, max(tree.depths)))

    def learn_seconds(self, seconds: float) -> None:
        self._step_seconds = (*self._step_seconds, max(seconds, 0.0))[-15:]

"""Chooses the depth of the drafts from the measured cost of a pass."""

from collections.abc import Callable, Sequence
from time import perf_counter

from ..core.cost import PassCost

DEEPEST = 7
WIDTH = 32  # of the rows that are timed
MOST_ROWS, REPEATS = 256, 3
TOO_SLOW = 3.0  # times a pass of one row: from there on, the time grows with the tokens
MARGIN = 1.05  # a deeper graph must promise this much more, since the estimates are rough


def measure_cost(run: Callable[[int], object], width: int) -> PassCost:
    """`run` makes a pass of so many rows of this width, and waits for its result."""
    sizes: list[int] = []
    seconds: list[float] = []
    run(1)
    while len(sizes) < 3 or (seconds[-1] < TOO_SLOW * seconds[0] and sizes[-1] < MOST_ROWS * width):
        rows, timings = 2 ** len(sizes), []
        for _ in range(REPEATS):
            start = perf_counter()
            run(rows)
            timings.append(perf_counter() - start)
        sizes.append(rows * width)
        seconds.append(max([min(timings), *seconds]))
    return PassCost(sizes, seconds, 0.0, 0.0)


class DepthChooser:
    """It reads no clock, so with the same measured cost a call repeats its depths, and therefore its text."""

    def __init__(self, cost: PassCost) -> None:
        self._cost = cost
        # They start as if one draft of two had been accepted, and one step had revealed one token.
        self._accepted, self._tried, self._revealed, self._steps = 1, 2, 1, 1

    def observe(self, revealed: int, would_accept: bool | None) -> None:
        """One step of the policy, and whether a draft would have held. That is known without scoring any draft."""
        self._revealed, self._steps = self._revealed + revealed, self._steps + 1
        if would_accept is not None:
            self._accepted, self._tried = self._accepted + would_accept, self._tried + 1

    def choose(self, rows: Sequence[tuple[int, int]]) -> int:
        """`rows` has the tokens that each row's node takes in a pass, and how many guesses it could draft."""
        rate, best, best_speed = self._accepted / self._tried, 0, 0.0
        gained = len(rows) * self._revealed / self._steps
        for depth in range(DEEPEST + 1):
            gained += sum(rate**depth for _, guesses in rows if 0 < depth <= guesses)
            tokens = sum(width * max(2 * min(depth, guesses), 1) for width, guesses in rows)
            if (speed := gained / float(self._cost.of_tokens(tokens))) > MARGIN * best_speed:
                best, best_speed = depth, speed
        return best

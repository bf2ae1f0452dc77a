"""How many tokens to score in each pass, and whether to draft at all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..core.cost import DEFAULT_MAX_NODES, PassCost
from ..core.tree import MAX_NODES, DraftBudget, Tree

NOISE = 0.25  # the logarithm of how far one timing may stray on a busy machine
Cohorts = Sequence[Sequence[Tree]]  # the trees of rows that advance together


@dataclass
class Correction:
    """How real passes differ from the calibration, for one size of batch.

    While every pass holds drafts, a wrong curve looks just like a slow machine. So a plain pass is
    slipped in now and then, and two in a row that come out much cheaper than expected are believed.
    """

    factors: NDArray[np.float64] = field(default_factory=lambda: np.zeros(MAX_NODES))  # logarithms, by width
    since_plain: int = 0
    interval: int = 4
    last_width: int = 2
    last_surprise: float = 0.0

    @property
    def wants_plain_pass(self) -> bool:
        return self.since_plain >= self.interval

    def learn(self, width: int, surprise: float) -> bool:
        """`surprise` is the logarithm of actual over expected time. Returns whether the curve was redrawn."""
        self.factors *= 0.9995
        self.factors[width - 1] += 0.05 * min(max(surprise, -NOISE), NOISE)
        if width > 1:
            self.since_plain, self.last_width = self.since_plain + 1, width
            return False
        if not self.since_plain:
            return False
        agreed = max(surprise, self.last_surprise)
        if redrawn := agreed < -NOISE:  # the missing cost is spread evenly over the nodes
            self.factors += np.log1p(math.expm1(-agreed) * np.arange(MAX_NODES) / (self.last_width - 1))
        if self.wants_plain_pass or surprise < -NOISE:
            self.interval = 2 if surprise < -NOISE else min(4 * self.interval, 64)
        self.since_plain, self.last_surprise = 0, 0.0 if redrawn else surprise
        return redrawn


@dataclass
class Experience:
    """What the budget has learned while running. Gains and losses are counted in plain passes."""

    corrections: dict[int, Correction] = field(default_factory=dict)  # by rows
    speedup: float = 1.0  # recent tokens per plain pass's worth of time
    trend: float = 0.25  # recent gain per round of drafting; it starts hopeful
    credit: float = 1.0
    on_notice: int = 0  # rounds of drafting until another stall is excused


class Budget:
    """A pinned budget: every round offers as many nodes as the drafter has, up to `nodes`."""

    def __init__(self, nodes: int) -> None:
        self.nodes = nodes

    def allow(self, rows: int, context: int, nodes: int, depth: int, branches: bool) -> DraftBudget | None:
        """This round's allowance within the target's limits, or None for a plain step."""
        nodes = min(nodes, self.nodes)
        return DraftBudget.pinned(nodes, depth, branches) if nodes > 1 and depth > 0 else None

    def width(self, cohorts: Cohorts) -> int:
        """How many nodes of each proposed tree to score."""
        return self.nodes

    def settle(self, width: int, gained: float, catching_up: float, drafting: float, scoring: float) -> None:
        """Learn from a round: the tokens per row that drafts added, and the seconds of each stage."""


class MeasuredBudget(Budget):
    """Scores the nodes that raise tokens per second, and stops drafting while that loses time.

    A node is worth scoring if its chance exceeds the tokens that its cost would buy at the going
    rate. Losses are paid from a credit that earns `PROBING` a round, which bounds what useless
    drafts cost and still tries them now and again.
    """

    PROBING = 0.02
    MOST_CREDIT = 4.0
    MOST_DEBT = 8.0
    NOTICE = 1000

    def __init__(self, cost: PassCost, experience: Experience) -> None:
        super().__init__(max(DEFAULT_MAX_NODES, cost.sizes[-1]))
        self._cost, self._learned = cost, experience
        self._slowness: float | None = None  # log of actual over expected time: the machine's mood
        self._costs = np.ones(self.nodes)
        self._correction = Correction()
        self._drafting = self._checking = False

    def allow(self, rows: int, context: int, nodes: int, depth: int, branches: bool) -> DraftBudget | None:
        learned = self._learned
        if rows not in learned.corrections:
            learned.corrections[rows] = Correction()
        if self._correction is not learned.corrections[rows]:
            self._correction, self._slowness = learned.corrections[rows], None
        costs = self._cost.of_widths(self.nodes, rows, context) * np.exp(self._correction.factors[: self.nodes])
        self._costs = np.minimum.accumulate(costs[::-1])[::-1]  # fewer nodes never cost more
        nodes = min(nodes, self.nodes)
        # Catching up is an investment: a drafter that pays may borrow for it, and then goes on.
        trusted = learned.trend > 0 and (self._drafting or learned.credit > -self.MOST_DEBT)
        self._drafting = nodes > 1 and depth > 0 and (trusted or learned.credit >= 0)
        # Only next to a pass with drafts does a plain one tell anything.
        self._checking = self._correction.wants_plain_pass and self._slowness is not None
        if not self._drafting or self._checking:
            return None
        # Rows share one width, so a row's node may ride on the better chances of other rows.
        slack = 1.0 if rows == 1 else 0.5
        prices = self._costs * (learned.speedup / self._costs[0])
        least = _least_slopes(prices[:nodes]) * slack
        rate = learned.speedup * rows / self._plain_seconds()
        return DraftBudget(least.tolist(), depth, branches, rate, prices.tolist())

    def width(self, cohorts: Cohorts) -> int:
        most = max(len(tree) for trees in cohorts for tree in trees)
        rows = sum(len(trees) for trees in cohorts)
        gains = sum(len(trees) * _expected_gains(trees, most) for trees in cohorts) / rows
        return int(np.argmax(gains - self._learned.speedup * self._costs[:most] / self._costs[0])) + 1

    def settle(self, width: int, gained: float, catching_up: float, drafting: float, scoring: float) -> None:
        learned = self._learned
        error = math.log(max(scoring, 1e-9) / self._costs[width - 1])
        if self._slowness is None:
            self._slowness = error
        # An outlier may be a stall of the whole machine, so only so much of it is blamed on the drafts.
        scored = self._costs[width - 1] / self._costs[0] * math.exp(min(error - self._slowness, 4 * NOISE))
        # A change that follows the width is the cost model's fault; the rest is the machine's.
        if self._correction.learn(width, error - self._slowness):
            self._slowness = error
        elif not self._checking:
            self._slowness += 0.3 * min(error - self._slowness, 2 * NOISE)

        learned.credit = min(learned.credit + self.PROBING, self.MOST_CREDIT)
        if self._drafting and not self._checking:
            spent = (scored if width > 1 else 1.0) + self._charge(drafting / self._plain_seconds())
            profit = 1 + gained - spent
            learned.trend += (profit - learned.trend) / 16
            learned.speedup = max(1.0, learned.speedup + (1 + gained - learned.speedup * spent) / (48 * spent))
            learned.credit += profit - catching_up / self._plain_seconds()

    def _charge(self, passes: float) -> float:
        """What a draft that took so long is charged. One very slow one may be a pause of the process, but not two."""
        learned = self._learned
        excused = learned.on_notice <= 0 and passes > self.MOST_CREDIT
        learned.on_notice = self.NOTICE if excused else learned.on_notice - 1
        return 0.0 if excused else passes

    def _plain_seconds(self) -> float:
        return float(self._costs[0]) * math.exp(self._slowness or 0.0)


def _least_slopes(costs: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each width, the lowest cost per node of going on to any greater width."""
    steps = np.arange(len(costs))
    distance = steps[None, 1:] - steps[:-1, None]
    slopes = (costs[None, 1:] - costs[:-1, None]) / np.maximum(distance, 1)
    return np.where(distance > 0, slopes, np.inf).min(axis=1)


def _expected_gains(trees: Sequence[Tree], most: int) -> NDArray[np.float64]:
    """Accepted tokens per row at each width, for rows that advance only as far as all of them can."""
    reach = np.zeros((len(trees), most, max(max(tree.depths) for tree in trees) + 1))
    for row, tree in enumerate(trees):
        reach[row, range(len(tree)), tree.depths] = tree.chances
    return np.minimum(reach.cumsum(axis=1), 1).prod(axis=0)[:, 1:].sum(axis=1)

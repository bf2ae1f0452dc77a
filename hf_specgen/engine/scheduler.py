"""Chooses how many draft tokens each sequence gets in a pass."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core.cost import DEFAULT_MAX_NODES, PassCost
from ..core.draft_budget import DraftBudget
from ..core.history import History
from ..core.tree import MAX_NODES, Tree

OVERTAKING = 0.5  # a row with n tokens remaining may yet gain about this times sqrt(n) more on the others
LONG_PATH = 16
Floats = NDArray[np.float64]


class Limits(NamedTuple):
    """Of one group: a sequence, or several that advance in step."""

    rows: int
    context: int  # cached tokens of all its rows
    max_nodes: int
    max_depth: int
    remaining: int  # tokens until its maximum length
    end_tokens: frozenset[int] = frozenset()
    is_sure: bool = False  # whether it has nearly certain drafts that cost no time to make


class Timing(NamedTuple):
    """Seconds for the parts of one step."""

    catching_up: float
    drafting: float
    scoring: float
    drafts_in_pass: bool = False  # whether `scoring` includes drafting, as one CUDA graph did both


class Scheduler:
    """For a fixed budget: every sequence gets as many nodes as the drafter offers, up to `nodes`.

    Each step calls `budgets`, then `cut` if there was any budget, then `update`, all with the same groups.
    """

    def __init__(self, nodes: int) -> None:
        self.nodes, self.ever_drafts = nodes, nodes > 1

    def budgets(self, groups: Sequence[Limits], branches: bool) -> list[DraftBudget | None]:
        """None for a group that gets no drafts."""
        return [
            DraftBudget([0.0] * (min(group.max_nodes, self.nodes) - 1), group.max_depth, branches, group.end_tokens)
            if self.ever_drafts and _has_room(group)
            else None
            for group in groups
        ]

    def cut(self, trees: Sequence[Sequence[Tree]]) -> list[int]:
        """How many nodes of each group's trees to score."""
        return [self.nodes] * len(trees)

    def update(self, results: Sequence[tuple[int, int]], timing: Timing) -> None:
        """Learn from the size of each group's trees, and the number of drafts that it accepted."""


class MeasuredScheduler(Scheduler):
    """Scores the nodes that raise tokens per second, and stops drafting while that loses time.

    A node is worth scoring if the probability of its acceptance exceeds its cost: the tokens that its share of the
    pass's time would otherwise yield.
    """

    def __init__(self, cost: PassCost, history: History, is_padded: bool = False, waits_for_all: bool = False) -> None:
        """
        Args:
            is_padded: Whether every row of a pass is as long as the largest tree.
            waits_for_all: Whether the sequences are of use only once all have ended, as in one `generate` call.
        """
        super().__init__(max(DEFAULT_MAX_NODES, cost.sizes[-1]))
        self._cost, self._history, self._is_padded, self._waits_for_all = cost, history, is_padded, waits_for_all
        self._slowdown = 1.0  # the last pass's time over its expected time
        self._last_pass: tuple[int, float] | None = None  # its tokens, and its time over the calibrated time
        self._is_drafting = False
        self._usual_nodes, self._longest_path = self.nodes, 0  # accepted lately

    def budgets(self, groups: Sequence[Limits], branches: bool) -> list[DraftBudget | None]:
        history, rows = self._history, sum(group.rows for group in groups)
        self._rows, self._total_rows = [group.rows for group in groups], rows
        is_allowed = history.allows_drafting(self._is_drafting)
        groups = [group if is_allowed or group.is_sure else group._replace(max_depth=0) for group in groups]
        self._is_drafting = any(map(_has_room, groups))
        # Building and cutting larger trees takes time, so they are considered only along a long copy.
        is_copying = not self._is_padded and self._longest_path > LONG_PATH and any(one.is_sure for one in groups)
        self.nodes = max(self._usual_nodes, min(4 * self._longest_path, MAX_NODES) * is_copying)
        is_large = self._last_pass is not None and self._last_pass[0] >= 2 * rows
        self._has_drafts = self._is_drafting and not (is_large and history.needs_plain_pass)

        # Each of these arrays has an entry for every number of drafts in the pass.
        most = rows * (self.nodes - 1) if self._has_drafts else 0
        self._calibrated = self._cost.by_drafts(most, rows, sum(group.context for group in groups) / rows)
        seconds = self._calibrated * np.arange(rows, rows + most + 1) ** history.exponent
        self._seconds = np.minimum.accumulate(seconds[::-1])[::-1]  # fewer tokens never cost more
        if not self._has_drafts:
            return [None] * len(groups)
        rate = max(history.speedup, 1.0) * rows / self._seconds[0]
        self._costs, self._values = rate * self._seconds, self._token_values(groups)
        return self._share_out(groups, branches, float(rate / self._slowdown))

    def _share_out(
        self, groups: Sequence[Limits], branches: bool, tokens_per_second: float
    ) -> list[DraftBudget | None]:
        """Each group's drafts are costed as if every row offered as many. `cut` later counts what they did offer."""
        rows = self._total_rows
        tree_costs = self._costs[::rows] / rows
        min_probs = _least_slopes(tree_costs)
        if rows > 1 and not self._is_padded:  # if only a few rows offer any, those may be cheaper
            cheapest = ((self._costs[1:rows] - self._costs[0]) / np.arange(1, rows)).min()
            min_probs[:rows] = np.minimum(min_probs[:rows], cheapest)
        elif rows > 1:  # a row's node is free if another row needs a pass of that size anyway
            min_probs /= 2
        # A padded pass holds trees of one size, so they must all fit every row.
        shared = min(self.nodes, *(group.max_nodes for group in groups)) if self._is_padded else self.nodes
        budgets: list[DraftBudget | None] = []
        for group, value in zip(groups, self._values, strict=True):
            if not _has_room(group) or min_probs[0] >= value:
                budgets.append(None)
                continue
            nodes = min(group.max_nodes, shared)
            probs, costs = (min_probs[: nodes - 1] / value).tolist(), (tree_costs[:nodes] / value).tolist()
            budgets.append(DraftBudget(probs, group.max_depth, branches, group.end_tokens, tokens_per_second, costs))
        return budgets

    def _token_values(self, groups: Sequence[Limits]) -> list[float]:
        """What one more token of each group is worth, relative to the average.

        Any row's token saves that row's own part of a later pass. The fixed part of a pass, such as reading the
        weights, is saved only if the row that ends last gains. That is probably one with many tokens remaining.
        """
        rows = self._total_rows
        if not self._waits_for_all or len(groups) == 1 or self._is_padded:
            return [1.0] * len(groups)
        own_part = min(max(self._seconds[rows] / self._seconds[0] - 1, 0.05), 1.0)
        remaining = np.array([group.remaining for group in groups])
        # How likely each row is to end last. A small lead means less when many tokens remain.
        odds = np.exp((remaining - remaining.max()) / (OVERTAKING * np.sqrt(remaining.max())))
        return (own_part + (1 - own_part) * rows * odds / (odds @ self._rows)).tolist()

    def cut(self, trees: Sequence[Sequence[Tree]]) -> list[int]:
        """Sorts the nodes of all sequences by their expected gain, and keeps as many as give the most profit."""
        if (most := max(len(tree) for own in trees for tree in own)) == 1:
            return [1] * len(trees)
        if self._is_padded:
            gains = sum(len(own) * _expected_gains(own, most) for own in trees)
            return [int(np.argmax(np.cumsum(gains) - self._costs[:: self._total_rows][:most])) + 1] * len(trees)
        # A sampled tree cannot be cut. Its size was chosen before its tokens were.
        sizes = [max(len(tree) if tree.distributions else 1 for tree in own) for own in trees]
        fixed = sum(len(own) * (size - 1) for own, size in zip(trees, sizes, strict=True))
        by_group = [
            value * _expected_gains(own, max(map(len, own)))[size:]
            for own, size, value in zip(trees, sizes, self._values, strict=True)
        ]
        owners = np.repeat(np.arange(len(trees)), [len(own) for own in by_group])
        # A node must not be sorted before an earlier node of its tree, which may be its parent.
        order = np.argsort(-np.concatenate([np.minimum.accumulate(own) for own in by_group]), kind="stable")
        tokens = np.array(self._rows)[owners[order]]
        profits = np.cumsum(np.concatenate(by_group)[order] * tokens) - self._costs[fixed + np.cumsum(tokens)]
        count = int(np.argmax([-self._costs[fixed], *profits]))
        return (np.bincount(owners[order[:count]], minlength=len(trees)) + sizes).tolist()

    def update(self, results: Sequence[tuple[int, int]], timing: Timing) -> None:
        history, rows, largest = self._history, self._total_rows, max(size for size, _ in results)
        self._longest_path = max(self._longest_path * 3 // 4, *(accepted for _, accepted in results))
        sizes = [largest if self._is_padded else size for size, _ in results]
        drafts, scoring = int(np.dot(self._rows, sizes)) - rows, max(timing.scoring, 1e-9)
        drafting = timing.drafting
        if timing.drafts_in_pass and drafts:  # passes without drafts show how fast the machine is
            expected = min(scoring, self._seconds[drafts] * self._slowdown)
            scoring, drafting = expected, drafting + scoring - expected
        this_pass = (rows + drafts, scoring / self._calibrated[drafts])
        history.record_pass(this_pass, self._last_pass)
        self._last_pass, self._slowdown = this_pass, scoring / self._seconds[drafts]
        if self._has_drafts:
            plain = self._seconds[0] * self._slowdown
            accepted = float(np.multiply(self._values, [accepted for _, accepted in results]) @ self._rows)
            history.record_drafts(1 + accepted / rows, scoring / plain, drafting / plain, timing.catching_up / plain)


def _has_room(group: Limits) -> bool:
    return group.max_nodes > 1 and group.max_depth > 0


def _least_slopes(costs: Floats) -> Floats:
    """For each size of tree, the lowest cost per node of going on to any greater size."""
    steps = np.arange(len(costs))
    distance = steps[None, 1:] - steps[:-1, None]
    slopes = (costs[None, 1:] - costs[:-1, None]) / np.maximum(distance, 1)
    return np.where(distance > 0, slopes, np.inf).min(axis=1)


def _expected_gains(trees: Sequence[Tree], size: int) -> Floats:
    """The accepted tokens that each further node adds for every row. Rows in step go only as far as all of them can."""
    if len(trees) == 1:
        return np.array([0.0, *trees[0].chances[1:], *[0.0] * (size - len(trees[0]))])
    reach = np.zeros((len(trees), size, max(max(tree.depths) for tree in trees) + 1))
    for row, tree in enumerate(trees):
        reach[row, range(len(tree)), tree.depths] = tree.chances
    return np.diff(np.minimum(reach.cumsum(axis=1), 1).prod(axis=0)[:, 1:].sum(axis=1), prepend=0)

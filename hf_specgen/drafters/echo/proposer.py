"""ECHO's inner loop: draft by retrieval, run the early layers on the drafts, and draft again with what they say."""

from collections.abc import Mapping
from time import perf_counter
from typing import TYPE_CHECKING

from ...core.draft_budget import DraftBudget
from ...core.tree import Tree
from ..proposer import Proposer
from .early_exit import EarlyExitBatch
from .states import EchoState

if TYPE_CHECKING:
    from .drafter import EchoDrafter

PAPER_WIDTH = 8  # the paper's rule has no estimate of its gain to set against the cost, so its steps stay small


class EchoProposer(Proposer):
    drafter: "EchoDrafter"
    states: dict[int, EchoState]
    _target: EarlyExitBatch

    def propose(self, budgets: Mapping[int, DraftBudget]) -> dict[int, Tree | Exception]:
        drafts = self._drafts(budgets)
        self.drafter.policy.drift()
        for _ in range(self.drafter.max_steps if budgets else 0):
            if (better := self._inner_step(budgets, drafts)) is None:
                break
            drafts = better
        return dict(drafts)

    def _drafts(self, budgets: Mapping[int, DraftBudget]) -> dict[int, Tree]:
        return {key: self.states[key].draft(budget) for key, budget in budgets.items()}

    def _inner_step(self, budgets: Mapping[int, DraftBudget], drafts: dict[int, Tree]) -> dict[int, Tree] | None:
        """The drafts after one more run of the early layers, or None if there is no room or no gain in one."""
        drafter, target, budget = self.drafter, self._target, next(iter(budgets.values()))
        spare = min(target.spare_nodes(key) - own.max_nodes for key, own in budgets.items())
        width, explored = min(drafter.width or drafter.settings.budget or budget.max_nodes, spare), 0.0
        if drafter.is_measured and width > 0:
            unexplored = [
                [tree.chances[node] for node in self.states[key].unexplored(tree)] for key, tree in drafts.items()
            ]
            probabilities = _mean_by_rank(unexplored)
            width = drafter.policy.best_width(probabilities[:width], budget)
            explored = sum(probabilities[:width])
        elif drafter.settings.budget is None and drafter.width is None:
            width = min(width, PAPER_WIDTH)
        if width < 1:
            return None

        start = perf_counter()
        trees = {
            key: self.states[key].to_explore(own, width, drafter.max_steps).within(target.vocabulary_size)
            for key, own in budgets.items()
        }
        likely = (token for key in trees for token in self.states[key].likely_tokens())
        if not (found := target.explore(trees, drafter.adapt, likely)):
            return None
        for key, (nodes, predictions) in found.items():
            self.states[key].take(trees[key], nodes, predictions)
        better = self._drafts(budgets)
        if drafter.is_measured:
            gained = sum(sum(better[key].chances) - sum(drafts[key].chances) for key in drafts) / len(drafts)
            spent = (perf_counter() - start) * budget.tokens_per_second / len(budgets)
            drafter.policy.learn(explored, gained, spent / budget.tree_costs[width - 1])
        return better


def _mean_by_rank(rows: list[list[float]]) -> list[float]:
    return [sum(row[rank] for row in rows if rank < len(row)) / len(rows) for rank in range(max(map(len, rows)))]

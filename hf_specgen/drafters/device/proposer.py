"""Chooses the size and depth of the trees that the device will build. Any other sequence is drafted on the host."""

from collections.abc import Mapping
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Any

from ...core.cost import DEFAULT_MAX_NODES
from ...core.draft_budget import DraftBudget
from ...core.fixed_layout import padded
from ...core.protocols import DraftRequest, VerifyResult
from ...core.tree import Tree
from ...runner.replay import MOST_TOKENS, ReplayBatch
from ..drafts import best_shape
from ..proposer import Proposer
from . import sampled
from .drafts import Drafts
from .likeliest import LikeliestDrafts, most_nodes, plan_likeliest
from .steps import DeviceSteps

if TYPE_CHECKING:
    from ..base import Drafter

DEPTHS = (1, 2, 3, 4, 6, 8, 12, 15)  # each has its own graphs, so there are few
FIRST_DEPTH, FIXED_DEPTH = 4, 8  # until steps have been timed; of a tree under a fixed budget
MOST_ROWS = 128


class DeviceProposer(Proposer):
    _target: ReplayBatch
    device_drafts: Drafts | None

    def __init__(self, drafter: "Drafter[Any]", target: ReplayBatch, steps: DeviceSteps) -> None:
        super().__init__(drafter, target)
        self._steps, self._rates = steps, drafter.tree_rates()
        self._unobserved: tuple[float, DraftBudget] | None = None  # when the device's drafts were asked for, and how

    def add(self, key: int, request: DraftRequest) -> None:
        super().add(key, request)
        self._steps.add(key, self.states[key])

    def remove(self, key: int) -> None:
        super().remove(key)  # first, since its state may still read from the steps' pool
        self._steps.remove(key)

    def takes_guide(self, key: int) -> bool:
        return super().takes_guide(key) and bool(self.states[key].request.constraints)

    def propose(self, budgets: Mapping[int, DraftBudget]) -> dict[int, Tree | Exception]:
        states = self._states_for_device(budgets)
        trees = super().propose({key: budget for key, budget in budgets.items() if key not in states})
        self.device_drafts = self._unobserved = None
        self._rates.fade()
        if states:
            self._unobserved = perf_counter(), budgets[next(iter(states))]
            trees |= self._plan(states, budgets)
        return trees

    def _states_for_device(self, budgets: Mapping[int, DraftBudget]) -> dict[int, Any]:
        """They must all want the same kind of drafts. A grammar lies on the host."""
        if not self._target.replays or len(budgets) > MOST_ROWS or self._steps.frozen in self._target.refusals.failed:
            return {}
        kinds = {}
        for key in budgets:
            state = self.states[key]
            sampling = state.request.sampling
            has_rule = sampling is None or (sampling.device_rule and state.request.warp)
            if has_rule and not state.request.constraints and self._steps.takes(state):
                kinds[key] = sampling and sampling.name
        return {key: self.states[key] for key, kind in kinds.items() if kind == next(iter(kinds.values()))}

    def _plan(self, states: dict[int, Any], budgets: Mapping[int, DraftBudget]) -> dict[int, Tree]:
        """Sets `device_drafts`. The trees that it returns only say what their nodes are expected to gain."""
        steps, first = self._steps, next(iter(states))
        sampling, rows, room = states[first].request.sampling, padded(len(states)), MOST_TOKENS // len(budgets)
        branches = budgets[first].branches and (sampling is None or sampling.branches)
        nodes = int(self.drafter.settings.budget or DEFAULT_MAX_NODES)
        depth = min(self._depth(budgets[first], len(states), branches), nodes - 1, self._target.max_depth)
        logits = steps.logit_count if steps.tokens is not None else min(steps.logit_count, self._target.logit_count)
        trees = {}
        if sampling is None:
            plan = plan_likeliest(rows, nodes, depth, steps.width if branches else 1, logits)
            self.device_drafts = LikeliestDrafts(steps, plan, states, budgets, self._refuse)
            for key, state in states.items():
                count = min(most_nodes(plan, budgets[key].depth), budgets[key].max_nodes, room) - 1
                chances = [1.0, *self._rates.chances(count)]
                trees[key] = Tree([state.tokens[-1], *[0] * count], [-1, *[0] * count], [0, *[1] * count], chances)
            return trees
        plan = sampled.plan_sampled(rows, nodes, min(depth, sampled.MOST_DEPTH), branches, logits)
        self.device_drafts = sampled.SampledDrafts(steps, plan, states, budgets, self._refuse, sampling=sampling)
        for key, state in states.items():
            own = replace(budgets[key], depth=min(plan.depth, budgets[key].depth), end_tokens=frozenset())
            shape = best_shape(self._rank_rates[key].probabilities()[: plan.children], own).first(min(nodes, room))
            trees[key] = sampled.fitted(replace(shape, tokens=[state.tokens[-1], *shape.tokens[1:]]), plan)
        return trees

    def _depth(self, budget: DraftBudget, rows: int, branches: bool) -> int:
        """The greatest at which the last step is still expected to be worth its time."""
        steps, rates = self._steps, self._rates
        if steps.width is None or not budget.tokens_per_second:
            return min(steps.max_depth, FIXED_DEPTH) if steps.width and branches else steps.max_depth
        if (seconds := rates.step_seconds) is None:
            return min(FIRST_DEPTH, steps.max_depth)
        worthwhile = (depth for depth in DEPTHS if budget.is_worth(rows * rates.step_acceptance**depth, seconds))
        return min(max(worthwhile, default=1), steps.max_depth)

    def _refuse(self, reason: str) -> None:
        self._target.refusals.fail(self._steps.frozen, reason, f"This {type(self.drafter).__name__}")

    def observe(self, key: int, result: VerifyResult) -> None:
        drafts = self.device_drafts
        if drafts is not None and drafts.chances is not None and key in drafts.keys and len(result.tree) > 1:
            self._learn_from_round(drafts)
            self._rates.learn_path(result.tree, result.path)
            if not drafts.plan.is_sampled:
                self.states[key].predicted = _predictions_along(result)
        super().observe(key, result)

    def _learn_from_round(self, drafts: Drafts) -> None:
        if self._unobserved is None or drafts.chances is None:
            return
        (start, budget), self._unobserved = self._unobserved, None
        self._rates.learn_chances(drafts.chances[:, 1:].mean(axis=0))
        if budget.tokens_per_second:  # one replay has drafted and scored, so the usual time for scoring is taken off
            size = min(sum(drafts.sizes) // len(drafts.sizes), len(budget.tree_costs))
            scoring = budget.tree_costs[size - 1] * len(drafts.sizes) / budget.tokens_per_second
            seconds = perf_counter() - start - self._target.recording_seconds - scoring
            self._rates.learn_seconds(seconds / drafts.plan.depth)


def _predictions_along(result: VerifyResult) -> dict[Any, Any]:
    """What the network said on the accepted path, so that the drafter's own estimates go on learning."""
    tree, found = result.tree, {}
    for depth, node in enumerate(result.path):
        children = tree.children(node)
        probs = (tree.chances[child] / (tree.chances[node] or 1.0) for child in children)
        found[tuple(result.tokens[:depth])] = tuple(tree.tokens[child] for child in children), tuple(probs)
    return found

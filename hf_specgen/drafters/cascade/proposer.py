"""Grows trees from all that is known, and runs the draft model on the nodes where that pays.

A node that the draft model has run takes its children from it. Any other node takes them from retrieval. One step
runs the likeliest nodes that have not run, so it checks retrieval's guesses and extends runners-up together.
"""

from collections.abc import Mapping
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

import torch

from ...core.draft_budget import DraftBudget
from ...core.protocols import DraftRequest, VerifyResult
from ...core.top_k import TOP
from ...core.tree import TokenPath, Tree
from ...runner import Batch
from ..base import DraftOutput, DraftState
from ..best_first import grow_tree
from ..drafts import valid_logits
from ..proposer import Proposer
from ..retrieval.memory import RetrievalMemory
from ..retrieval.state import RetrievalState
from .estimates import Reliability, StepCost

if TYPE_CHECKING:
    from .drafter import CascadeDrafter

MOST_PATHS = 16  # of one sequence in a step
LEAST_GAIN = 0.02  # tokens, for a step under a fixed budget, where time counts for nothing


class Step(NamedTuple):
    paths: list[TokenPath]
    gain: float  # expected tokens


class Cascade:
    """One sequence's drafts."""

    def __init__(self, state: DraftState, reliability: Reliability, tables: RetrievalMemory | None) -> None:
        self.state, self.reliability = state, reliability
        self._retrieval = None if tables is None else RetrievalState(state.request, tables)
        self._retrieved: dict[TokenPath, dict[int, float]] = {}  # these two are for one round
        self._mixed: dict[TokenPath, list[tuple[int, float]]] = {}

    def tree(self, budget: DraftBudget) -> Tree:
        if self._retrieval is not None:
            self._retrieval.min_prob = budget.min_probs[0] if budget.min_probs else 0.0
        return grow_tree(self.state.tokens[-1], self._candidates, budget)

    def _candidates(self, path: TokenPath) -> list[tuple[int, float]]:
        if path not in self._retrieved:
            self._retrieved[path] = {} if self._retrieval is None else dict(self._retrieval.candidates(path))
        if path not in self.state.predicted:
            return list(self._retrieved[path].items())
        if path not in self._mixed:
            self._mixed[path] = self.reliability.candidates(self.state.predicted[path], self._retrieved[path])
        return self._mixed[path]

    def next_step(self, tree: Tree, budget: DraftBudget, slope: float, cost: float) -> Step:
        """`cost` is that of a step of one token, counted in tokens, and `slope` what each further one adds to it."""
        paths, chances = tree.texts_after(()), tree.chances
        if not (new := self._open_nodes(tree, paths, budget)):
            return Step([], 0.0)
        # Retrieval goes on after each new draft, so a draft is worth as many tokens as it has been adding here.
        tops = [node for node in new if tree.parents[node] not in new]
        tokens_per_draft = sum(chances[node] for node in new) / sum(chances[node] for node in tops)
        acceptance = self.reliability.first_choice
        # A further node must be likely enough to save a later step, and to gain more than it costs.
        least_chance = slope * max(chances[new[0]], cost / max(acceptance * tokens_per_draft, 1e-3))
        chosen = [node for node in new if node == new[0] or chances[node] > least_chance][:MOST_PATHS]
        gains = (acceptance * chances[node] - _chance_to_beat(tree, node, budget) for node in chosen)
        return Step([paths[node] for node in chosen], tokens_per_draft * sum(max(gain, 0.0) for gain in gains))

    def _open_nodes(self, tree: Tree, paths: list[TokenPath], budget: DraftBudget) -> list[int]:
        """Those that the draft model could run now or after their parents, likeliest first."""
        predicted, depth = self.state.predicted, min(budget.depth, self.state.max_depth) if budget.min_probs else 0
        nodes = [
            node
            for node, path in enumerate(paths)
            if path not in predicted and len(path) < depth and not (node and path[-1] in budget.end_tokens)
        ]
        if self.state.branches:
            return nodes
        # Its cache holds one chain, so only a child of the last node that has run can follow.
        return [
            node
            for node in nodes
            if paths[node][:-1] == next(reversed(predicted), ()) and bool(node) == bool(predicted)
        ][:1]

    def take(self, paths: list[TokenPath], output: DraftOutput, vocabulary_size: int | None) -> None:
        if (preview := self.state.request.preview) is None or vocabulary_size is None:
            predicted = output.top_k(TOP)
        else:
            predicted = preview(valid_logits(output.target_logits(), vocabulary_size), paths)
        self.state.predicted.update(zip(paths, predicted, strict=True))

    def learn(self, result: VerifyResult) -> None:
        for depth, emitted in enumerate(result.tokens):
            if (path := tuple(result.tokens[:depth])) in self.state.predicted:
                self.reliability.learn(self.state.predicted[path], self._retrieved.get(path, {}), emitted)
        self._retrieved, self._mixed = {}, {}
        if self._retrieval is not None:
            self._retrieval.observe(result)


def _chance_to_beat(tree: Tree, node: int, budget: DraftBudget) -> float:
    """A node's new child replaces its best child so far or the last node of a full tree, or lengthens the pass."""
    is_full = len(tree) == budget.max_nodes
    price = max(tree.chances[-1], budget.min_probs[-1]) if is_full else budget.min_probs[len(tree) - 1]
    return max([price, *(tree.chances[child] for child in tree.children(node))])


class CascadeProposer(Proposer):
    drafter: "CascadeDrafter"

    def __init__(self, drafter: "CascadeDrafter", target: Batch | None) -> None:
        super().__init__(drafter, target)
        self._cascades: dict[int, Cascade] = {}

    def add(self, key: int, request: DraftRequest) -> None:
        super().add(key, request)
        if request.sampling is None:
            self._cascades[key] = Cascade(self.states[key], *self.drafter.for_user(request.user).learned)

    def remove(self, key: int) -> None:
        self._cascades.pop(key, None)
        super().remove(key)

    def observe(self, key: int, result: VerifyResult) -> None:
        if key in self._cascades:
            self._cascades[key].learn(result)
        super().observe(key, result)

    @torch.no_grad()
    def propose(self, budgets: Mapping[int, DraftBudget]) -> dict[int, Tree | Exception]:
        """Sampled trees have their shape fixed beforehand, so they are grown as for any other drafter."""
        sampled = super().propose({key: own for key, own in budgets.items() if key not in self._cascades})
        cascades = {key: self._cascades[key] for key in budgets if key not in sampled}
        trees = {key: cascade.tree(budgets[key]) for key, cascade in cascades.items()}
        steps = 0
        while cascades := self._step_together(cascades, trees, budgets):
            steps += 1
        if not steps:
            self.drafter.step_cost.fade()
            for key in trees:
                self._cascades[key].reliability.drift_to(self.drafter.prior)
        return {**sampled, **trees}

    def _step_together(
        self, cascades: dict[int, Cascade], trees: dict[int, Tree], budgets: Mapping[int, DraftBudget]
    ) -> dict[int, Cascade]:
        """Run the draft model once if that pays, and update `trees`. Only the sequences that took part may go on."""
        if not cascades:
            return {}
        start, budget = perf_counter(), budgets[next(iter(cascades))]
        cost = self.drafter.step_cost if budget.tokens_per_second else StepCost()  # a fixed budget ignores timing
        slope, single = cost.slope, cost.seconds * budget.tokens_per_second
        steps = {key: one.next_step(trees[key], budgets[key], slope, single) for key, one in cascades.items()}
        steps = {
            key: step for key, step in steps.items() if step.gain > max(len(step.paths) * slope * single, LEAST_GAIN)
        }
        tokens = sum(len(step.paths) for step in steps.values())
        if not steps or not budget.is_worth(sum(step.gain for step in steps.values()), cost.of(tokens)):
            return {}
        outputs = self.drafter.next_logits({cascades[key].state: step.paths for key, step in steps.items()})
        going = {key: cascades[key] for key in steps if cascades[key].state in outputs}
        size = None if self._target is None else self._target.vocabulary_size
        for key, cascade in going.items():
            cascade.take(steps[key].paths, outputs[cascade.state], size)
            trees[key] = cascade.tree(budgets[key])
        cost.record(tokens, perf_counter() - start)
        return going

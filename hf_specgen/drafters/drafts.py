"""The two ways in which one sequence's tree is built from a drafter's answers, step by step."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..core.constraint import Constraint, without_banned
from ..core.draft_budget import DraftBudget
from ..core.draft_sampling import DraftSampling
from ..core.top_k import TOP
from ..core.tree import TokenPath, Tree
from .acceptance import RankRates
from .best_first import BestFirst, grow_tree

if TYPE_CHECKING:
    from .base import DraftOutput, DraftState

TYPICAL_ACCEPTANCE = 0.7  # of some child of a node, for judging a step of the network before it has run
SKIPPED_RUN = 6  # sure tokens that save more steps of a network than its drafts after them would gain


class LikeliestDraft:
    """The tree of the likeliest paths. It suits the match rule, at any temperature."""

    def __init__(self, state: "DraftState", budget: DraftBudget) -> None:
        if not state.branches:
            budget = replace(budget, branches=False)
        self.state, self._budget = state, budget
        state.min_prob = budget.min_probs[0] if budget.min_probs else 0.0
        self._max_depth = state.max_depth if state.wants_network(budget) else 0
        # A network cannot go on after nodes that it has not seen, so it runs through a few sure ones too.
        asks_always = self._max_depth > 0 and budget.guide is not None and budget.guide.sure_length < SKIPPED_RUN
        width = state.paths_per_step(budget) if budget.branches and self._max_depth else 1
        self._search = BestFirst(state.tokens[-1], budget, width, asks_always)
        self._find_open_nodes()

    @property
    def is_done(self) -> bool:
        return not self._search.frontier

    def _find_open_nodes(self) -> None:
        """Sets `paths`, which the network could continue, and the tokens that this is expected to gain."""
        search, state = self._search, self.state
        self.paths: list[TokenPath] = []
        self.expected_tokens = 0.0
        for node in search.frontier if self._max_depth else ():
            path = search.paths[node]
            if len(path) < self._max_depth and (not path or path[:-1] in state.predicted):
                self.paths.append(path)
                self.expected_tokens += TYPICAL_ACCEPTANCE * search.tree.chances[node]

    def advance(self, output: "DraftOutput | None") -> None:
        """`output` is for `paths`. Without one, the state may still have candidates that it looks up."""
        search, state = self._search, self.state
        if output is not None:
            state.predicted.update(zip(self.paths, output.top_k(self._most_children), strict=True))
        search.advance([state.candidates(search.paths[node]) for node in search.frontier])
        self._find_open_nodes()

    @cached_property
    def _most_children(self) -> int:
        # The n-th child of a node cannot have a probability above 1/n.
        useful = sum(least * (rank + 1) < 1 for rank, least in enumerate(self._budget.min_probs))
        return max(TOP, useful * self._budget.branches)

    def result(self) -> Tree:
        return self._search.result()


class SampledDraft:
    """A tree whose tokens are sampled from the drafter, for the verifiers that weigh drafts by their probability.

    Its shape is fixed before any token is sampled, and is then filled level by level. If the value of a token
    could decide whether it is scored, those verifiers would no longer give the target's distribution.
    """

    def __init__(
        self, state: "DraftState", budget: DraftBudget, sampling: DraftSampling, rates: RankRates, vocabulary_size: int
    ) -> None:
        self.state, self._sampling, self._size = state, sampling, vocabulary_size
        branches = budget.branches and sampling.branches and state.branches
        budget = replace(budget, depth=min(budget.depth, state.max_depth), branches=branches, end_tokens=frozenset())
        self._shape, self._tree = (
            best_shape(rates.probabilities()[:vocabulary_size], budget),
            Tree.root(state.tokens[-1]),
        )
        # For each node that gets children next, the nodes of the shape that they stand for.
        self._level = {0: self._shape.children(0)} if len(self._shape) > 1 else {}

    @property
    def is_done(self) -> bool:
        return not self._level

    @property
    def paths(self) -> list[TokenPath]:
        return [self._tree.path_to(node) for node in self._level]

    @property
    def expected_tokens(self) -> float:
        return sum(self._shape.chances[place] for places in self._level.values() for place in places)

    def advance(self, output: "DraftOutput | None") -> None:
        paths, level, self._level = self.paths, self._level, {}
        if output is None:
            return
        logits, tree = valid_logits(output.target_logits(), self._size), self._tree
        if constraints := self.state.request.constraints:
            logits = torch.stack([_legal(row, path, constraints) for row, path in zip(logits, paths, strict=True)])
        probs = self._sampling.warp(logits).softmax(dim=-1)
        for index, (parent, places) in enumerate(level.items()):
            hidden_state = None if output.hidden_states is None else output.hidden_states[index]
            tokens, tree.distributions[parent] = self._sampling.children(
                logits[index], probs[index], len(places), hidden_state, self.state.request.generator
            )
            for token, place in zip(tokens, places, strict=True):
                if constraints and logits[index, token] == -torch.inf:  # it only made up the number
                    continue
                node = tree.add(parent, token, self._shape.chances[place])
                if below := self._shape.children(place):
                    self._level[node] = below

    def result(self) -> Tree:
        return self._tree


def _legal(logits: Tensor, path: TokenPath, constraints: Sequence[Constraint]) -> Tensor:
    """The logits without banned tokens, unless none would be left."""
    for constraint in constraints:
        if (legal := constraint.legal(path)) is not None:
            masked = without_banned(logits, legal.mask)
            logits = masked.where(masked.amax().isfinite(), logits)
    return logits


def best_shape(by_rank: list[float], budget: DraftBudget) -> Tree:
    """The best tree if acceptance depended only on a child's rank. Its tokens are those ranks."""
    shape = grow_tree(0, lambda _: enumerate(by_rank), budget)
    if not budget.tree_costs:
        return shape
    return shape.first(int(np.argmax(np.cumsum(shape.chances) - budget.tree_costs[: len(shape)])) + 1)


def valid_logits(logits: Tensor, size: int) -> Tensor:
    """A broken drafter may be useless, but must not raise, so every row is made to give a distribution."""
    logits = logits[:, :size].float().nan_to_num(nan=-1e4, posinf=1e4, neginf=-torch.inf)
    logits = logits.where(logits.amax(dim=-1, keepdim=True).isfinite(), 0.0)
    return torch.nn.functional.pad(logits, (0, size - logits.shape[1]), value=-torch.inf)

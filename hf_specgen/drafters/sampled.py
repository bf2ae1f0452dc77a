"""Drafts that come with the drafter's distribution, for the verifiers that need it."""

from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.draft_sampling import DraftSampling
from ..core.tree import DraftBudget, Tree, grow_tree
from .base import Drafter, DraftRequest, DraftState, Outlook, Reading, Turn


class DrawnDrafts:
    """Wraps a drafter for one call. A tree's shape is settled before any of its tokens is drawn: all the
    rules but the match rule are biased if a token's value decides whether it is tried."""

    def __init__(self, drafter: Drafter[Any], drawing: DraftSampling) -> None:
        if drafter.lacks_distribution:
            raise ValueError(
                f"This verifier weighs each draft by its probability, and cannot go with this drafter, since "
                f"{drafter.lacks_distribution}: use a draft model, DFlash or EAGLE-3 without retrieval, "
                "or the match rule."
            )
        self._drafter, self._drawing = drafter, drawing
        self.branches = drafter.branches and drawing.branches
        self._rates = drafter.rank_rates((drawing.name, self.branches))
        self._offered: list[tuple[DraftState, int, Tree]] = []  # each last tree, with the length of its text

    def begin(self, request: DraftRequest) -> DraftState:
        return self._drafter.begin(request)

    def catch_up(self, states: Sequence[DraftState]) -> None:
        self._drafter.catch_up(states)

    def propose(self, turn: Turn) -> dict[int, Tree]:
        self._learn()
        states, size = list(turn.states.values()), turn.session.vocabulary_size
        allowances = [turn.allowances[row] for row in turn.states]
        with self._drafter.outlook(states, self._drawing.with_states) as outlook:
            fillings = [
                _Filling(self._shape(allowance, outlook, size), state.tokens[-1])
                for state, allowance in zip(states, allowances, strict=True)
            ]
            level_seconds = 0.0
            while hoped := sum(filling.hoped for filling in fillings):
                if hoped < allowances[0].tokens_per_second * level_seconds:
                    break
                began = perf_counter()
                readings = outlook.read([[one.tree.path_to(node) for node in one.level] for one in fillings])
                for filling, reading in zip(fillings, readings, strict=True):
                    filling.advance(reading and Reading(_fitted(reading.logits, size), reading.states), self._drawing)
                level_seconds = perf_counter() - began
        trees = [filling.tree for filling in fillings]
        self._offered = [
            (one, len(one.tokens), tree.without_distributions()) for one, tree in zip(states, trees, strict=True)
        ]
        return dict(zip(turn.states, trees, strict=True))

    def _shape(self, allowance: DraftBudget, outlook: Outlook, size: int) -> Tree:
        """The best tree if chances went by rank alone. Its tokens are those ranks."""
        ranks = list(enumerate(self._rates.chances()[:size]))
        depth, branches = min(allowance.depth, outlook.depth), allowance.branches and outlook.branches
        blind = replace(allowance, depth=depth, branches=branches, end_tokens=frozenset())
        shape = grow_tree(0, lambda _, nodes: [ranks] * len(nodes), blind)
        if not allowance.prices:
            return shape
        return shape.first(int(np.argmax(np.cumsum(shape.chances) - allowance.prices[: len(shape)])) + 1)

    def _learn(self) -> None:
        for state, length, tree in self._offered:
            emitted = state.tokens[length:]
            for node, token in zip(tree.follow(emitted), emitted, strict=False):
                self._rates.learn([tree.tokens[child] for child in tree.children(node)], token)


class _Filling:
    """Fills a shape with tokens, one level at a time."""

    def __init__(self, shape: Tree, root: int) -> None:
        self.tree, self._shape = Tree.root(root), shape
        self.level = {0: shape.children(0)} if len(shape) > 1 else {}  # parents in the tree: their slots in the shape

    @property
    def hoped(self) -> float:
        return sum(self._shape.chances[slot] for slots in self.level.values() for slot in slots)

    def advance(self, reading: Reading | None, drawing: DraftSampling) -> None:
        level, self.level = self.level, {}
        if reading is None:
            return
        probs = drawing.warp(reading.logits).softmax(dim=-1)
        for index, (parent, slots) in enumerate(level.items()):
            state = None if reading.states is None else reading.states[index]
            tokens, self.tree.distributions[parent] = drawing.children(
                reading.logits[index], probs[index], len(slots), state
            )
            for token, slot in zip(tokens, slots, strict=True):
                node = self.tree.add(parent, token, self._shape.chances[slot])
                if below := self._shape.children(slot):
                    self.level[node] = below


def _fitted(logits: Tensor, size: int) -> Tensor:
    """A broken drafter must only be useless, so every row is made a distribution."""
    logits = logits[:, :size].float().nan_to_num(nan=-1e4, posinf=1e4, neginf=-torch.inf)
    logits = logits.where(logits.amax(dim=-1, keepdim=True).isfinite(), 0.0)
    return torch.nn.functional.pad(logits, (0, size - logits.shape[1]), value=-torch.inf)

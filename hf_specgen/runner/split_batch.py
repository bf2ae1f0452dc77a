"""A tree session whose early layers can run ahead. The late layers later take up the saved states."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.tree import Tree
from .batch import Scores
from .layers import Edit, Halt, LayerGate
from .padded_batch import PaddedBatch


class _Scratch:
    """The nodes of one row that the early layers have seen since the last `keep`, in the order of their columns."""

    def __init__(self, root: int) -> None:
        self.tree = Tree.root(root)
        self._columns: dict[tuple[int, int], int] = {}  # by the parent's column and the token

    def merge(self, tree: Tree) -> list[int]:
        """The column of each node. Those that are new get the next ones."""
        columns = [0]
        for parent, token in zip(tree.parents[1:], tree.tokens[1:], strict=True):
            key = (columns[parent], token)
            if key not in self._columns:
                self._columns[key] = self.tree.add(*key)
            columns.append(self._columns[key])
        return columns

    def pad(self, width: int) -> None:
        while len(self.tree) < width:
            self.tree.depths[self.tree.add(0, self.tree.tokens[0])] = 0  # a deeper position may not exist


class SplitBatch(PaddedBatch):
    """`explore` any number of times, then `score`. No layer sees a node twice."""

    def __init__(self, *arguments: Any, exit_layer: int) -> None:
        super().__init__(*arguments)
        self.exit_layer = exit_layer
        self._gate = LayerGate(self.model)
        self._scratches: list[_Scratch] = []
        self._states: list[Tensor] = []  # what the early layers left, as [rows, columns, width] for each run

    @property
    def spare(self) -> int:
        """How many more nodes of a row the early layers can take before the next `keep`."""
        # Hooks inside the model were written for passes that go through all of it.
        return 0 if self.watch.has_inner_hooks else self.room - self._explored

    @property
    def _explored(self) -> int:
        return sum(states.shape[1] for states in self._states)

    def explore(self, trees: Mapping[int, Tree], adapter: Edit | None = None) -> dict[int, tuple[list[int], Tensor]]:
        """Run the early layers on the nodes that they have not seen. There is a tree for each running row.

        Returns those nodes and their early logits: the model's final norm and head on the adapted states.
        """
        rows, start = self._rows[: self.cursor.active], self._explored
        columns, logits = self._run_early([trees[row] for row in rows], adapter or (lambda states: states))
        found = {}
        for slot, row in enumerate(rows):
            nodes = [node for node, column in enumerate(columns[slot]) if column >= start]
            if nodes and logits is not None:
                found[row] = (nodes, logits[slot, [columns[slot][node] - start for node in nodes]])
        return found

    def score(self, trees: Sequence[Tree], start: int = 0, last_only: bool = False) -> Scores:
        if not self._states:
            return super().score(trees, start, last_only)
        columns, _ = self._run_early(trees, _halt)
        ends, width = self.cursor.ends, max(map(len, trees))
        self._move(
            self._cache.layers[: self.exit_layer],
            [
                (slot, ends[slot] + column, ends[slot] + node)
                for slot, own in enumerate(columns)
                for node, column in enumerate(own)
                if column != node
            ],
        )
        index = torch.tensor([own + [0] * (width - len(own)) for own in columns])
        states = torch.cat(self._states, dim=1)[torch.arange(len(trees))[:, None], index]
        self.layer_passes -= self.exit_layer
        with self._gate.set(range(self.exit_layer), {self.exit_layer: lambda _: states}):
            return super().score(trees, start, last_only)

    def _run_early(self, trees: Sequence[Tree], then: Edit) -> tuple[list[list[int]], Tensor | None]:
        start, logits = self._explored, None
        if not start:
            self._scratches = [_Scratch(tree.tokens[0]) for tree in trees]
        columns = [scratch.merge(tree) for scratch, tree in zip(self._scratches, trees, strict=True)]
        width = max(len(scratch.tree) for scratch in self._scratches)
        if width == start:
            return columns, None
        for scratch in self._scratches:
            scratch.pad(width)

        def save(states: Tensor) -> Tensor:
            if states.ndim != 3:
                raise ValueError("The layers pass on more than one state per token.")
            self._states.append(states.clone())
            return then(states)

        inputs = self._inputs_for([scratch.tree for scratch in self._scratches], start, width - start)
        self.layer_passes += self.exit_layer
        with self._running(), self._gate.set(range(self.exit_layer, self.depth), {self.exit_layer: save}):
            logits = self.model.forward(**inputs).logits  # hooks on the whole model wait for the real logits
        return columns, logits

    def _keep(self, paths: Sequence[Sequence[int]]) -> None:
        self._states = []
        super()._keep(paths)


def _halt(_states: Tensor) -> Tensor:
    raise Halt

"""Runs the low-bit copy on the target's own batch, whose keys and values it reads where they lie."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...core.tree import TokenPath, Tree
from ...runner import Batch
from ...runner.batch import Nodes, RectangularBatch


class SharedCacheRunner:
    def __init__(self, batch: Batch, draft_model: Any) -> None:
        self._batch, self._view = batch, batch.view_of(draft_model)
        self._trees: dict[int, Tree] = {}  # what has run in this round, by key
        self._nodes: dict[tuple[int, TokenPath], int] = {}

    def end_round(self) -> None:
        self._trees, self._nodes = {}, {}

    def next_logits(self, paths: Mapping[int, tuple[int, list[TokenPath]]]) -> dict[int, Tensor]:
        """For each key, from its root and its paths, the logits after those paths."""
        starts = {key: len(tree) for key, tree in self._trees.items()}
        for key, (root, own) in paths.items():
            tree = self._trees.setdefault(key, Tree.root(self._embeddable(root)))
            for path in own:
                self._nodes[key, path] = (
                    tree.add(self._nodes[key, path[:-1]], self._embeddable(path[-1])) if path else 0
                )
        keys = self._padded() if isinstance(self._batch, RectangularBatch) else paths
        new = {key: range(starts.get(key, 0), len(self._trees[key])) for key in keys}
        work = {key: Nodes(self._trees[key], nodes, len(nodes)) for key, nodes in new.items()}
        output = self._batch.run_drafts(self._view, work)
        return {key: output.logits[output.rows[key]][: len(own)] for key, (_, own) in paths.items()}

    def _embeddable(self, token: int) -> int:
        """Retrieval may offer a prompt's placeholders, or tokens from before the vocabulary was cut."""
        return token if 0 <= token < self._batch.vocabulary_size else 0

    def _padded(self) -> list[int]:
        """Such a batch takes as many nodes for every sequence, even for those that need none."""
        assert isinstance(self._batch, RectangularBatch)
        width = max(map(len, self._trees.values()))
        for key in self._batch.keys:
            tree = self._trees.setdefault(key, Tree.root(0))
            while len(tree) < width:
                tree.add(0, 0)
        return list(self._batch.keys)

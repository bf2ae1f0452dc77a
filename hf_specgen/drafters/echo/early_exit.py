"""A flat batch whose early layers can run ahead. The late layers later continue from the saved hidden states."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ...core.protocols import ScoredTree
from ...core.top_k import POOL, TopK, as_top_k, largest
from ...core.tree import Tree
from ...runner.batch import Nodes, PassOutput
from ...runner.flat_batch import FlatBatch
from ...runner.layers import Edit, Halt, LayerGate
from .shortlist import ShortlistHead
from .states import EARLY_TOP


@dataclass
class _Explored:
    """The nodes of one sequence that the early layers have seen since the last commit."""

    tree: Tree
    states: list[Tensor] = field(default_factory=list)  # what the early layers gave, for each node that has run
    _nodes: dict[tuple[int, int], int] = field(default_factory=dict)  # by parent and token

    def merge(self, tree: Tree) -> list[int]:
        """Each of these nodes' numbers in our tree, to which the new ones are added."""
        nodes = [0]
        for parent, token in zip(tree.parents[1:], tree.tokens[1:], strict=True):
            key = (nodes[parent], token)
            if key not in self._nodes:
                self._nodes[key] = self.tree.add(*key)
            nodes.append(self._nodes[key])
        return nodes


class EarlyExitBatch(FlatBatch):
    """Call `explore` any number of times before `score`. No layer sees a node twice.

    All layers store a node's keys in the slot that it got when it was explored.
    """

    def __init__(self, *arguments: Any, exit_layer: int) -> None:
        super().__init__(*arguments)
        self._exit_layer, self._gate, self._view = exit_layer, LayerGate(self.model), self.model
        self._explored: dict[int, _Explored] = {}
        self._scored_as: dict[int, list[int]] = {}  # the explored node that each node of a scored tree is
        self._is_early = False

    def spare_nodes(self, key: int) -> int:
        """How many more of this sequence's nodes the early layers can take before the next commit."""
        if not self._gate.is_ready:  # Transformers' own prefill runs on another view
            return 0
        return self.max_nodes(key) - (len(self._explored[key].states) if key in self._explored else 0)

    def explore(
        self, trees: Mapping[int, Tree], adapter: Edit | None = None, likely: Iterable[int] = ()
    ) -> dict[int, tuple[list[int], list[TopK]]]:
        """Run the early layers on the nodes that they have not seen.

        Returns those nodes, and what the model's final norm and head predict from their adapted states. A large head
        scores only common tokens and the `likely` ones.
        """
        starts = {key: len(own.states) for key, own in self._explored.items()}
        with self._shortlisted(likely) as shortlist:
            numbers, logits = self._run_early(trees, adapter or (lambda states: states))
        found = {}
        for key, own in logits.items():
            start = starts.get(key, 0)
            nodes = [node for node, number in enumerate(numbers[key]) if number >= start]
            values, places = largest(own[[numbers[key][node] - start for node in nodes]].float(), POOL)
            tokens = places if shortlist is None else shortlist.tokens_at(places)
            found[key] = (nodes, as_top_k(tokens[:, :EARLY_TOP], values.softmax(dim=-1)[:, :EARLY_TOP]))
        return found

    @contextmanager
    def _shortlisted(self, likely: Iterable[int]) -> Iterator[ShortlistHead | None]:
        if self._shortlist is None:
            yield None
            return
        self._shortlist.also_score(likely)
        head = vars(self._view.get_output_embeddings())
        before, head["forward"] = head.get("forward"), self._shortlist
        try:
            yield self._shortlist
        finally:
            head["forward"] = before
            if before is None:
                del head["forward"]

    @cached_property
    def _shortlist(self) -> ShortlistHead | None:
        return ShortlistHead.of(self._view.get_output_embeddings(), self.operators)

    def prepare_probe(self, trees: Mapping[int, Tree]) -> None:
        """Some nodes are explored early and out of order, and some are never scored."""
        self.explore({key: Tree.chain([tree.tokens[0], *tree.tokens[:0:-1]]) for key, tree in trees.items()})
        self.explore({key: tree.leading_to([len(tree) - 1]).first(2) for key, tree in trees.items()})

    def _score(self, trees: Mapping[int, Tree], chunks: Mapping[int, int]) -> dict[int, ScoredTree]:
        if not self._explored:
            return super()._score(trees, chunks)
        self._scored_as, _ = self._run_early(trees, _halt)
        ordered = {key: sorted(set(numbers)) for key, numbers in self._scored_as.items()}
        states = torch.stack([self._explored[key].states[node] for key, nodes in ordered.items() for node in nodes])
        self.layer_passes -= self._exit_layer
        with self._gate.set(range(self._exit_layer), {self._exit_layer: lambda _: states[None]}):
            output = self.run({key: Nodes(self._explored[key].tree, own, len(own)) for key, own in ordered.items()})
        # Back to the order of the trees that were given.
        rows = [
            output.rows[key].start + ordered[key].index(number)
            for key, numbers in self._scored_as.items()
            for number in numbers
        ]
        ends = accumulate(map(len, trees.values()))
        slices = {key: slice(end - len(tree), end) for (key, tree), end in zip(trees.items(), ends, strict=True)}
        return PassOutput(output.logits[rows], slices).scored(trees)

    def _run_early(self, trees: Mapping[int, Tree], then: Edit) -> tuple[dict[int, list[int]], dict[int, Tensor]]:
        numbers, work = {}, {}
        for key, tree in trees.items():
            explored = self._explored.setdefault(key, _Explored(Tree.root(tree.tokens[0])))
            numbers[key] = explored.merge(tree)
            if new := range(len(explored.states), len(explored.tree)):
                work[key] = Nodes(explored.tree, new, len(new))
        if not work:
            return numbers, {}

        def save(states: Tensor) -> Tensor:
            if states.ndim != 3:
                raise ValueError("The layers pass on more than one state per token.")
            for key, own in zip(work, states[0].clone().split([len(one.new) for one in work.values()]), strict=True):
                self._explored[key].states += own
            return then(states)

        self.layer_passes -= self.layer_count - self._exit_layer
        self._is_early = True
        try:
            with self._gate.set(range(self._exit_layer, self.layer_count), {self._exit_layer: save}):
                output = self.run(work)
                return numbers, {key: output.logits[rows] for key, rows in output.rows.items()}
        finally:
            self._is_early = False
        return numbers, {}  # the pass was halted after the early layers

    def _forward(self, inputs: dict[str, Any]) -> Any:
        # A hook on the whole model counts its real passes, and calling `forward` leaves them out.
        return self._view.forward(**inputs) if self._is_early else super()._forward(inputs)

    def _commit(self, paths: Mapping[int, Sequence[int]]) -> None:
        numbers, self._scored_as, self._explored = self._scored_as, {}, {}
        super()._commit(
            {key: [numbers[key][node] for node in path] for key, path in paths.items()} if numbers else paths
        )


def _halt(_states: Tensor) -> Tensor:
    raise Halt

"""Grows the tree whose nodes have the highest total probability of acceptance (DDTree, arXiv 2604.12989)."""

import heapq
from bisect import bisect_right, insort
from collections.abc import Callable, Iterable, Iterator

from ..core.draft_budget import Candidates, DraftBudget
from ..core.tree import TokenPath, Tree


class BestFirst:
    """While there is a `frontier`, give `advance` the candidates for the children of its nodes, likeliest first.

    The frontier holds up to `width` nodes, for drafters to which one call for many nodes is cheaper than many calls.
    """

    def __init__(self, root: int, budget: DraftBudget, width: int = 1, asks_always: bool = False) -> None:
        """Unless it `asks_always`, nodes whose children the budget's guide is sure of never join the frontier."""
        self.tree = Tree.root(root)
        self.paths: list[TokenPath] = [()]  # for each node
        self.frontier: list[int] = []
        self._budget, self._min_probs, self._width = budget, budget.min_probs, width
        self._skips = None if asks_always else budget.guide
        self._waiting: list[tuple[float, int, int]] = []  # a heap of (-probability, parent, token): one for each parent
        self._siblings: dict[int, Iterator[tuple[int, float]]] = {}
        self._taken: list[float] = []  # -probability of each node, sorted
        if budget.min_probs and budget.depth > 0:
            self._expand(0)
            self._grow()

    def advance(self, candidates: Iterable[Candidates]) -> None:
        guide = self._budget.guide
        for parent, own in zip(self.frontier, candidates, strict=True):
            self._siblings[parent] = iter(own if guide is None else guide.merged(self.paths[parent], own))
            self._offer_next_child(parent)
        self.frontier = []
        self._grow()

    def _grow(self) -> None:
        tree, waiting, budget = self.tree, self._waiting, self._budget
        while waiting and len(self.frontier) < self._width and self._is_worth_scoring(-waiting[0][0]):
            key, parent, token = heapq.heappop(waiting)
            node = tree.add(parent, token, -key)
            self.paths.append((*self.paths[parent], token))
            insort(self._taken, key)
            if budget.branches:
                self._offer_next_child(parent)
            if tree.depths[node] < budget.depth and token not in budget.end_tokens and self._is_worth_scoring(-key):
                self._expand(node)

    def _expand(self, node: int) -> None:
        if self._skips is None or (sure := self._skips.sure(self.paths[node])) is None:
            self.frontier.append(node)
        else:
            self._siblings[node] = iter(sure)
            self._offer_next_child(node)

    def result(self) -> Tree:
        return self.tree.likeliest(self._budget.max_nodes)

    def _is_worth_scoring(self, probability: float) -> bool:
        rank = bisect_right(self._taken, -probability)
        return rank < len(self._min_probs) and probability > self._min_probs[rank]

    def _offer_next_child(self, parent: int) -> None:
        if (child := next(self._siblings[parent], None)) is not None:
            heapq.heappush(self._waiting, (-self.tree.chances[parent] * min(child[1], 1.0), parent, child[0]))


def grow_tree(root: int, candidates: Callable[[TokenPath], Candidates], budget: DraftBudget, width: int = 1) -> Tree:
    """A whole tree, where the candidates after a path need no step of a network."""
    search = BestFirst(root, budget, width)
    while search.frontier:
        search.advance([candidates(search.paths[node]) for node in search.frontier])
    return search.result()

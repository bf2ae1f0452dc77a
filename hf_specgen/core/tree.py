"""Draft trees, and the one builder that grows them for every drafter."""

import heapq
from bisect import bisect_right, insort
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

MAX_NODES = 256
TYPICAL_ACCEPTANCE = 0.7  # of some child of a node, for judging a draft pass before it is run
TokenPath = tuple[int, ...]  # the drafted tokens that lead to a node
Children = Iterable[tuple[int, float]]  # (token, chance of acceptance if the parent is accepted)


@dataclass(frozen=True)
class DraftDistribution:
    """The drafter's distribution after one node, and which children were drawn from it. The others were chosen."""

    logits: Tensor  # over the target's vocabulary, before any warper
    probs: Tensor  # after the call's warpers
    drawn: list[int]  # in order, without replacement, and with the chosen children withheld
    state: Tensor | None = None  # the drafter's last hidden state


@dataclass
class Tree:
    """Possible continuations of a text. Node 0 is its newest token, and parents precede children.

    `chances[node]` estimates how likely the whole path to the node is to be accepted. A chain and
    a lone root are trees too. One with `draws` must be scored whole: a cut that looks at drawn tokens is a bias.
    """

    tokens: list[int]
    parents: list[int] = field(default_factory=lambda: [-1])
    depths: list[int] = field(default_factory=lambda: [0])
    chances: list[float] = field(default_factory=lambda: [1.0])
    distributions: dict[int, DraftDistribution] = field(default_factory=dict, repr=False, compare=False)  # by parent

    @classmethod
    def root(cls, token: int) -> "Tree":
        return cls([token])

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "Tree":
        count = len(tokens)
        return cls(list(tokens), list(range(-1, count - 1)), list(range(count)), [1.0] * count)

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, parent: int, token: int, chance: float = 1.0) -> int:
        self.tokens.append(token)
        self.parents.append(parent)
        self.depths.append(self.depths[parent] + 1)
        self.chances.append(chance)
        return len(self.tokens) - 1

    def child(self, parent: int, token: int) -> int | None:
        for node in range(parent + 1, len(self.tokens)):
            if self.parents[node] == parent and self.tokens[node] == token:
                return node
        return None

    def children(self, parent: int) -> list[int]:
        return [node for node in range(parent + 1, len(self)) if self.parents[node] == parent]

    def path_to(self, node: int) -> TokenPath:
        return (*self.path_to(self.parents[node]), self.tokens[node]) if node else ()

    def without_distributions(self) -> "Tree":
        return replace(self, distributions={}) if self.distributions else self

    def follow(self, tokens: Iterable[int]) -> list[int]:
        """The root, then the nodes that spell as many of `tokens` as the tree holds."""
        path = [0]
        for token in tokens:
            if (node := self.child(path[-1], token)) is None:
                break
            path.append(node)
        return path

    def first(self, count: int) -> "Tree":
        return Tree(self.tokens[:count], self.parents[:count], self.depths[:count], self.chances[:count])

    def likeliest(self, count: int) -> "Tree":
        """The `count` likeliest nodes, likeliest first, so that `first` cuts the result well."""
        order = sorted(range(1, len(self)), key=lambda node: -self.chances[node])
        return self._rebuilt(order[: count - 1])

    def leading_to(self, nodes: Iterable[int]) -> "Tree":
        """Only these nodes and their ancestors."""
        kept: set[int] = set()
        for node in nodes:
            while node > 0 and node not in kept:
                kept.add(node)
                node = self.parents[node]
        return self._rebuilt(sorted(kept))

    def texts_after(self, before: tuple[int, ...]) -> list[tuple[int, ...]]:
        """For each node, `before`, which ends with the root, and then the path to the node."""
        texts = [before]
        for parent, token in zip(self.parents[1:], self.tokens[1:], strict=True):
            texts.append((*texts[parent], token))
        return texts

    def within(self, vocabulary_size: int) -> "Tree":
        """Without the branches that start with a token outside the vocabulary."""
        nodes = [node for node in range(1, len(self)) if 0 <= self.tokens[node] < vocabulary_size]
        return self if len(nodes) == len(self) - 1 else self._rebuilt(nodes)

    def _rebuilt(self, nodes: list[int]) -> "Tree":
        tree, renamed = Tree.root(self.tokens[0]), {0: 0}
        for node in nodes:
            if self.parents[node] in renamed:
                renamed[node] = tree.add(renamed[self.parents[node]], self.tokens[node], self.chances[node])
        return tree


@dataclass(frozen=True)
class DraftBudget:
    """What a drafter may offer in one round."""

    min_probs: Sequence[float]  # one per draft node: what the n-th likeliest needs to be worth scoring
    depth: int
    branches: bool = True
    tokens_per_second: float = 0.0  # the price of a drafter's own time; 0 when the budget is pinned
    prices: Sequence[float] = ()  # the tokens that a row forgoes for a pass of 1, 2, ... nodes; empty when pinned
    end_tokens: frozenset[int] = frozenset()  # nothing is drafted after these

    @classmethod
    def pinned(cls, nodes: int, depth: int = MAX_NODES, branches: bool = True) -> "DraftBudget":
        return cls([0.0] * (nodes - 1), depth, branches)

    @property
    def chain_length(self) -> int:
        return min(len(self.min_probs), self.depth)


class TreeBuilder:
    """Grows the tree whose nodes have the highest total chance (DDTree, arXiv 2604.12989).

    While there is a `frontier`, give `advance` the children of its nodes, likeliest first. It holds
    up to `width` nodes at once, for drafters that pay by the call.
    """

    def __init__(self, root: int, allowance: DraftBudget, width: int = 1) -> None:
        self.tree = Tree.root(root)
        self.frontier = [0] if allowance.min_probs and allowance.depth > 0 else []
        self._allowance, self._least, self._width = allowance, allowance.min_probs, width
        self._waiting: list[tuple[float, int, int]] = []  # a heap of (-chance, parent, token): one for each parent
        self._siblings: dict[int, Iterator[tuple[int, float]]] = {}
        self._taken: list[float] = []  # -chance of each node, sorted

    def advance(self, children: Iterable[Children]) -> None:
        tree, waiting, allowance = self.tree, self._waiting, self._allowance
        for parent, own in zip(self.frontier, children, strict=True):
            self._siblings[parent] = iter(own)
            self._offer_next_child(parent)
        self.frontier = []
        while waiting and len(self.frontier) < self._width and self._has_room(-waiting[0][0]):
            key, parent, token = heapq.heappop(waiting)
            node = tree.add(parent, token, -key)
            insort(self._taken, key)
            if allowance.branches:
                self._offer_next_child(parent)
            if tree.depths[node] < allowance.depth and token not in allowance.end_tokens and self._has_room(-key):
                self.frontier.append(node)

    def result(self) -> Tree:
        return self.tree.likeliest(len(self._least) + 1)

    def _has_room(self, chance: float) -> bool:
        rank = bisect_right(self._taken, -chance)
        return rank < len(self._least) and chance > self._least[rank]

    def _offer_next_child(self, parent: int) -> None:
        if (child := next(self._siblings[parent], None)) is not None:
            heapq.heappush(self._waiting, (-self.tree.chances[parent] * min(child[1], 1.0), parent, child[0]))


def grow_tree(
    root: int, expand: Callable[[Tree, list[int]], Iterable[Children]], allowance: DraftBudget, width: int = 1
) -> Tree:
    """A whole `TreeBuilder`, where `expand(tree, nodes)` gives the children of each node."""
    growth = TreeBuilder(root, allowance, width)
    while growth.frontier:
        growth.advance(expand(growth.tree, growth.frontier))
    return growth.result()

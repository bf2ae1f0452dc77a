"""Trees of draft tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from ..utils.pickles import restore_attributes

MAX_NODES = 256
TokenPath = tuple[int, ...]  # the draft tokens that lead from the root to a node


@dataclass(frozen=True)
class DraftDistribution:
    """The drafter's distribution after one node, and which of the node's children were sampled from it."""

    logits: Tensor  # over the target's vocabulary, before temperature, top-k and the like
    probs: Tensor  # after them
    sampled: list[int]  # in order, without replacement; any other children were chosen as the likeliest tokens
    hidden_state: Tensor | None = None  # the input of the drafter's output head


@dataclass
class Tree:
    """Possible continuations of a text. Node 0 is the newest token of the text, and parents precede children.

    `chances[node]` is the estimated probability that the whole path to the node is accepted. A chain and a
    lone root are trees too. A tree with `distributions` was sampled and must be scored whole, because pruning
    it by its tokens would change the output distribution.
    """

    tokens: list[int]
    parents: list[int] = field(default_factory=lambda: [-1])
    depths: list[int] = field(default_factory=lambda: [0])
    chances: list[float] = field(default_factory=lambda: [1.0])
    distributions: dict[int, DraftDistribution] = field(default_factory=dict, repr=False, compare=False)  # by parent

    __setstate__ = restore_attributes

    @classmethod
    def root(cls, token: int) -> "Tree":
        return cls([token])

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "Tree":
        count = len(tokens)
        return cls(list(tokens), list(range(-1, count - 1)), list(range(count)), [1.0] * count)

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, parent: int, token: int, probability: float = 1.0) -> int:
        self.tokens.append(token)
        self.parents.append(parent)
        self.depths.append(self.depths[parent] + 1)
        self.chances.append(probability)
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
        if len(self) == 1:
            return self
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
        if 0 <= min(self.tokens) <= max(self.tokens) < vocabulary_size:
            return self
        nodes = [node for node in range(1, len(self)) if 0 <= self.tokens[node] < vocabulary_size]
        return self if len(nodes) == len(self) - 1 else self._rebuilt(nodes)

    def _rebuilt(self, nodes: list[int]) -> "Tree":
        tree, renamed = Tree.root(self.tokens[0]), {0: 0}
        for node in nodes:
            if self.parents[node] in renamed:
                renamed[node] = tree.add(renamed[self.parents[node]], self.tokens[node], self.chances[node])
        return tree

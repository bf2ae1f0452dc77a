"""One request's inner loop: which nodes the early layers see next, and which go on to the late layers."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from math import sqrt

from ...core.top_k import TOP, TopK
from ...core.tree import DraftBudget, Tree
from ..base import DraftRequest, VerifyResult
from ..retrieval.drafter import RetrievalState
from ..retrieval.memory import RetrievalMemory
from ..retrieval.tables import NGram, as_top_k, blend
from ..retrieval.weights import Bucket, Sources

EARLY_TOP = 16


@dataclass
class Agreement:
    """How often the early layers' first choice was the last layer's, along the text."""

    agreed: int = 0
    compared: int = 0


class EchoState(RetrievalState):
    """Until something is explored in a round, it drafts as the retrieval drafter does."""

    def __init__(self, request: DraftRequest, memory: RetrievalMemory, agreement: Agreement) -> None:
        super().__init__(request, memory)
        self._agreement = agreement
        # These two last for one round.
        self._explored: dict[NGram, TopK] = {}
        self._expanded: dict[NGram, list[tuple[int, float]]] = {}

    @abstractmethod
    def to_explore(self, allowance: DraftBudget, width: int, buffer: int) -> Tree:
        """A tree with at most `width` nodes that the early layers have not seen."""

    def unexplored(self, tree: Tree) -> list[int]:
        return [node for node, context in enumerate(tree.texts_after(self.tail)) if context not in self._explored]

    def take(self, tree: Tree, nodes: list[int], predictions: list[TopK]) -> None:
        """What the early layers predict after these nodes."""
        contexts = tree.texts_after(self.tail)
        for node, (tokens, probabilities) in zip(nodes, predictions, strict=True):
            self._explored[contexts[node]] = (tokens, probabilities)
            self._expanded.pop(contexts[node], None)
            self._memory.early.add(contexts[node], (tokens[:TOP], probabilities[:TOP]))

    def learn(self, outcome: VerifyResult) -> None:
        contexts, predictions = outcome.tree.texts_after(self.tail), outcome.predictions
        for node in outcome.path:
            if (early := self._explored.get(contexts[node])) is not None:
                self._agreement.compared += 1
                self._agreement.agreed += early[0][0] == predictions[node][0][0]
        self._learn(outcome, contexts, predictions)
        self._explored, self._expanded = {}, {}

    def children(self, context: NGram) -> list[tuple[int, float]]:
        if context not in self._expanded:
            self._expanded[context] = super().children(context)
        return self._expanded[context]

    def _gather(self, context: NGram) -> tuple[Bucket, Sources, float]:
        situation, evidence, prior = super()._gather(context)
        if (early := self._explored.get(context)) is None:
            if recalled := self._memory.early.matches(context):
                evidence[f"early after {len(recalled)}"] = recalled[-1]
            return situation, evidence, prior
        retrieved = dict(blend(self._memory.trust.weigh(situation, evidence, prior), 4 * TOP))
        evidence.update(early=early, sharpened=_sharpened(early), agreed=_shared(early, retrieved))
        return (*situation, 1), evidence, max(prior, 0.9)


class RerankState(EchoState):
    """Our rule: early logits are one more kind of evidence, and the best tree under all of it goes on."""

    def to_explore(self, allowance: DraftBudget, width: int, buffer: int) -> Tree:
        tree = self.propose(_sized(allowance, len(self._explored) + width))
        return tree.leading_to(self.unexplored(tree)[:width])


class PathState(EchoState):
    """The paper's rule: only the path that the early layers would write themselves goes on."""

    def to_explore(self, allowance: DraftBudget, width: int, buffer: int) -> Tree:
        *path, bonus = self._early_path()
        tree = Tree.chain([*path, bonus])
        if len(path) >= min(buffer, allowance.chain_length + 1) or (path and path[-1] in allowance.end_tokens):
            return Tree.root(tree.tokens[0])
        below = replace(_sized(allowance, width), depth=allowance.depth - len(path))
        branch = self._grow((*self.tail, *tree.tokens[1:]), below)
        for parent, token in zip(branch.parents[1:], branch.tokens[1:], strict=True):
            tree.add(parent + len(path), token)
        return tree

    def propose(self, allowance: DraftBudget) -> Tree:
        if not self._explored:
            return super().propose(allowance)
        chain = Tree.chain(self._early_path()[:-1][: allowance.chain_length + 1])
        rate = (self._agreement.agreed + 1) / (self._agreement.compared + 2)
        return replace(chain, chances=[rate**depth for depth in chain.depths])

    def _early_path(self) -> list[int]:
        """The root and the early layers' first choices. They have seen all but the last, the early bonus token."""
        context, path = self.tail, [self.tokens[-1]]
        while (early := self._explored.get(context)) is not None:
            context = (*context, early[0][0])
            path.append(context[-1])
        return path


def _sized(allowance: DraftBudget, nodes: int) -> DraftBudget:
    return replace(allowance, min_probs=[0.0] * (nodes - 1))


def _sharpened(early: TopK) -> TopK:
    """Greedy decoding takes the first choice far more often than its probability says."""
    cubes = [share**3 for share in early[1][:4]]
    return early[0][:4], tuple(cube / (sum(cubes) + 1e-12) for cube in cubes)


def _shared(early: TopK, retrieved: dict[int, float]) -> TopK:
    """Tokens that both sources name. A sum of the two undervalues them, since the sources err apart."""
    pairs = [(token, share * sqrt(retrieved[token])) for token, share in zip(*early, strict=True) if token in retrieved]
    total = sum(weight for _, weight in pairs) + 0.02
    return as_top_k([(token, weight / total) for token, weight in pairs])

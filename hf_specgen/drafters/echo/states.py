"""One sequence's part of the inner loop: which nodes the early layers see next, and which go on to the late layers."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from math import sqrt

from ...core.draft_budget import DraftBudget
from ...core.protocols import DraftRequest, VerifyResult
from ...core.top_k import TOP, TopK
from ...core.tree import Tree
from ..best_first import grow_tree
from ..retrieval.memory import PREDICTION_LENGTHS, RetrievalMemory
from ..retrieval.state import RetrievalState
from ..retrieval.tables import ContextTable, NGram, as_top_k, blend
from ..retrieval.weights import Bucket, Sources

EARLY_TOP = 16
RECENT = 1024


@dataclass
class Agreement:
    """How often the early layers' first choice was the last layer's, along the text."""

    agreed: int = 0
    compared: int = 0


class EchoMemory(RetrievalMemory):
    """Early predictions have a table of their own, so that poor ones cannot spoil the target's."""

    tables = (*RetrievalMemory.tables, "early")

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.early = ContextTable(PREDICTION_LENGTHS[:2], keep=TOP, rate=0.5, capacity=capacity)


class EchoState(RetrievalState):
    """Until something is explored in a round, it drafts as the retrieval drafter does."""

    _memory: EchoMemory

    def __init__(self, request: DraftRequest, memory: EchoMemory, agreement: Agreement) -> None:
        super().__init__(request, memory)
        self._agreement = agreement
        # These two last for one round.
        self._explored: dict[NGram, TopK] = {}
        self._expanded: dict[NGram, list[tuple[int, float]]] = {}

    def draft(self, budget: DraftBudget) -> Tree:
        return grow_tree(self.tokens[-1], self.candidates, budget)

    @abstractmethod
    def to_explore(self, budget: DraftBudget, width: int, buffer: int) -> Tree:
        """A tree with at most `width` nodes that the early layers have not seen."""

    def unexplored(self, tree: Tree) -> list[int]:
        return [node for node, context in enumerate(tree.texts_after(self.tail)) if context not in self._explored]

    def likely_tokens(self) -> set[int]:
        """The recent text, and retrieval's candidates in this round."""
        return {*self.tokens[-RECENT:], *(token for own in self._expanded.values() for token, _ in own)}

    def take(self, tree: Tree, nodes: list[int], predictions: list[TopK]) -> None:
        """What the early layers predict after these nodes."""
        contexts = tree.texts_after(self.tail)
        for node, (tokens, probabilities) in zip(nodes, predictions, strict=True):
            self._explored[contexts[node]] = (tokens, probabilities)
            self._expanded.pop(contexts[node], None)
            self._memory.early.add(contexts[node], (tokens[:TOP], probabilities[:TOP]))

    def learn(self, result: VerifyResult) -> None:
        contexts, predictions = result.tree.texts_after(self.tail), result.top_k
        for node in result.path:
            if (early := self._explored.get(contexts[node])) is not None:
                self._agreement.compared += 1
                self._agreement.agreed += early[0][0] == predictions[node][0][0]
        super().learn(result)
        self._explored, self._expanded = {}, {}

    def _after(self, context: NGram) -> list[tuple[int, float]]:
        if context not in self._expanded:
            self._expanded[context] = super()._after(context)
        return self._expanded[context]

    def _sources(self, context: NGram) -> tuple[Bucket, Sources, float]:
        bucket, sources, prior = super()._sources(context)
        if (early := self._explored.get(context)) is None:
            if recalled := self._memory.early.matches(context):
                sources[f"early after {len(recalled)}"] = recalled[-1]
            return bucket, sources, prior
        retrieved = dict(blend(self._memory.weights.weigh(bucket, sources, prior), 4 * TOP))
        sources.update(early=early, sharpened=_sharpened(early), agreed=_shared(early, retrieved))
        return (*bucket, 1), sources, max(prior, 0.9)


class RerankState(EchoState):
    """Our rule: early logits are one more source of candidates, and the best tree under all sources is scored."""

    def to_explore(self, budget: DraftBudget, width: int, buffer: int) -> Tree:
        tree = self.draft(_sized(budget, len(self._explored) + width))
        return tree.leading_to(self.unexplored(tree)[:width])


class PathState(EchoState):
    """The paper's rule: only the path that the early layers would write themselves is scored."""

    def to_explore(self, budget: DraftBudget, width: int, buffer: int) -> Tree:
        *path, bonus = self._early_path()
        tree = Tree.chain([*path, bonus])
        if len(path) >= min(buffer, budget.chain_length + 1) or (path and path[-1] in budget.end_tokens):
            return Tree.root(tree.tokens[0])
        below = replace(_sized(budget, width), depth=budget.depth - len(path), guide=None)  # it has another root
        branch = grow_tree(bonus, lambda more: self.candidates((*tree.tokens[1:], *more)), below)
        for parent, token in zip(branch.parents[1:], branch.tokens[1:], strict=True):
            tree.add(parent + len(path), token)
        return tree

    def draft(self, budget: DraftBudget) -> Tree:
        is_known = budget.guide is not None and budget.guide.sure_length > 1
        if not self._explored or is_known or self.request.constraints:  # the early layers know of neither
            return super().draft(budget)
        chain = Tree.chain(self._early_path()[:-1][: budget.chain_length + 1])
        rate = (self._agreement.agreed + 1) / (self._agreement.compared + 2)
        return replace(chain, chances=[rate**depth for depth in chain.depths])

    def _early_path(self) -> list[int]:
        """The root and the early layers' first choices. They have seen all but the last, the early bonus token."""
        context, path = self.tail, [self.tokens[-1]]
        while (early := self._explored.get(context)) is not None:
            context = (*context, early[0][0])
            path.append(context[-1])
        return path


def _sized(budget: DraftBudget, nodes: int) -> DraftBudget:
    return replace(budget, min_probs=[0.0] * (nodes - 1))


def _sharpened(early: TopK) -> TopK:
    """Greedy decoding takes the first choice far more often than its probability says."""
    cubes = [share**3 for share in early[1][:4]]
    return early[0][:4], tuple(cube / (sum(cubes) + 1e-12) for cube in cubes)


def _shared(early: TopK, retrieved: dict[int, float]) -> TopK:
    """Tokens that both sources name. Their errors are nearly independent, so a sum of the two undervalues these."""
    pairs = [(token, share * sqrt(retrieved[token])) for token, share in zip(*early, strict=True) if token in retrieved]
    total = sum(weight for _, weight in pairs) + 0.02
    return as_top_k([(token, weight / total) for token, weight in pairs])

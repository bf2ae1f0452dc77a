"""Retrieval beside another drafter. The two are mixed at every node, so each can continue the other's tokens."""

from collections.abc import Mapping

from ...core.draft_budget import Candidates
from ...core.protocols import VerifyResult
from ...core.top_k import TopK
from ...core.tree import TokenPath
from .state import MOST_CHILDREN, RetrievalState
from .tables import as_top_k, blend
from .weights import Bucket, MixtureWeights, Sources


class MergedRetrieval:
    def __init__(self, retrieval: RetrievalState, weights: MixtureWeights) -> None:
        self._retrieval, self._weights = retrieval, weights
        self._retrieved: dict[TokenPath, list[tuple[int, float]]] = {}  # in this round

    def retrieved(self, path: TokenPath) -> list[tuple[int, float]]:
        if path not in self._retrieved:
            self._retrieved[path] = self._retrieval.candidates(path)
        return self._retrieved[path]

    def candidates(self, path: TokenPath, predicted: TopK) -> Candidates:
        if not predicted[0]:
            return self.retrieved(path)
        return blend(self._weights.weigh(*self._sources(path, predicted)), 2 * MOST_CHILDREN)

    def gain_over_retrieval(self, result: VerifyResult) -> int:
        """The accepted drafts that retrieval alone would have found less likely than any node of this tree."""
        least, chance, accepted = min(result.tree.chances), 1.0, result.tokens[:-1]
        for depth, token in enumerate(accepted):
            if (chance := chance * dict(self.retrieved(tuple(accepted[:depth]))).get(token, 0.0)) < least:
                return len(accepted) - depth
        return 0

    def learn(self, result: VerifyResult, predicted: Mapping[TokenPath, TopK]) -> None:
        for depth, emitted in enumerate(result.tokens):  # first, while the tables do not know the answer
            if (path := tuple(result.tokens[:depth])) in predicted:
                self._weights.learn(*self._sources(path, predicted[path]), emitted)
        self._retrieval.observe(result)
        self._retrieved = {}

    def _sources(self, path: TokenPath, predicted: TopK) -> tuple[Bucket, Sources, float]:
        retrieved = as_top_k(self.retrieved(path))
        sources = {name: one for name, one in (("retrieval", retrieved), ("network", predicted)) if one[0]}
        confidence = [int(3 * min(one[1][0], 0.99)) if one[0] else -1 for one in (retrieved, predicted)]
        return (min(len(path), 1), *confidence), sources, 1.0

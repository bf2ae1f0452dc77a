"""From a network's predictions to the chances by which its tree is grown."""

from collections.abc import Mapping
from typing import Protocol

from ...core.top_k import TopK
from ...core.tree import Children, TokenPath
from ..acceptance import AcceptanceRates
from ..base import VerifyResult
from ..retrieval.drafter import MOST_CHILDREN, RetrievalState
from ..retrieval.tables import as_top_k, blend
from ..retrieval.weights import Bucket, MixtureWeights, Sources

NOTHING: TopK = ((), ())


class Ranking(Protocol):
    def children(self, path: TokenPath, prediction: TopK) -> Children: ...

    def learn(self, outcome: VerifyResult, predictions: Mapping[TokenPath, TopK]) -> None:
        """`predictions` are all that the network made for this draft."""


class AsPredicted:
    """The network's own probabilities, as in DDTree. Only their order matters when the budget is pinned."""

    def children(self, path: TokenPath, prediction: TopK) -> Children:
        return zip(*prediction, strict=True)

    def learn(self, outcome: VerifyResult, predictions: Mapping[TokenPath, TopK]) -> None:
        pass


class AsAccepted:
    """Corrected by what has been accepted, so that chances can be weighed against time."""

    def __init__(self, rates: AcceptanceRates) -> None:
        self._rates = rates

    def children(self, path: TokenPath, prediction: TopK) -> Children:
        return self._rates.children(list(zip(*prediction, strict=True)))

    def learn(self, outcome: VerifyResult, predictions: Mapping[TokenPath, TopK]) -> None:
        offers = {path: list(zip(*prediction, strict=True)) for path, prediction in predictions.items()}
        self._rates.learn_along(offers, outcome.tokens)


class WithRetrieval:
    """Mixed with retrieval's candidates at every node, so either source can go on from the other's tokens."""

    def __init__(self, retrieval: RetrievalState, trust: MixtureWeights) -> None:
        self._retrieval, self._trust = retrieval, trust

    def children(self, path: TokenPath, prediction: TopK) -> Children:
        return blend(self._trust.weigh(*self._gather(path, prediction)), 2 * MOST_CHILDREN)

    def learn(self, outcome: VerifyResult, predictions: Mapping[TokenPath, TopK]) -> None:
        for depth, emitted in enumerate(outcome.tokens):  # before the tables know the answer
            if (path := tuple(outcome.tokens[:depth])) in predictions:
                self._trust.learn(*self._gather(path, predictions[path]), emitted)
        self._retrieval.observe(outcome)

    def _gather(self, path: TokenPath, prediction: TopK) -> tuple[Bucket, Sources, float]:
        retrieved = as_top_k(self._retrieval.children((*self._retrieval.tail, *path)))
        evidence = {kind: one for kind, one in (("retrieval", retrieved), ("network", prediction)) if one[0]}
        sureness = [int(3 * min(one[1][0], 0.99)) if one[0] else -1 for one in (retrieved, prediction)]
        return (min(len(path), 1), *sureness), evidence, 1.0

"""How often each source of candidates is right, learned from the tokens that are emitted."""

from ...core.top_k import TopK
from ...utils.pickles import copy_attributes

Sources = dict[str, TopK]  # by name; the names are saved, so they must not change
Bucket = tuple[int, ...]  # a kind of node, such as one with matches of certain lengths
PRIOR_COUNT = 4.0
MOST_COUNT = 256.0  # older counts fade, so that the weights follow a change of task or temperature


class MixtureWeights:
    """The weights of a mixture of predictions, fitted by online expectation-maximisation.

    There is one set for each bucket, since a short match is less often right when there is also a long one.
    They sum to less than 1: the rest is the probability of a token that no source named.
    """

    __getstate__ = copy_attributes

    def __init__(self) -> None:
        self.tallies: dict[tuple[Bucket, str], tuple[float, float]] = {}  # hits and attempts

    def weigh(self, bucket: Bucket, sources: Sources, prior: float) -> list[tuple[float, TopK]]:
        """`prior` is the assumed probability that any of the sources is right, until counts take over."""
        start = PRIOR_COUNT * prior / max(len(sources), 1)
        weighed = []
        for name, top_k in sources.items():
            hits, attempts = self.tallies.get((bucket, name), (0.0, 0.0))
            weighed.append(((hits + start) / (attempts + PRIOR_COUNT), top_k))
        return weighed

    def learn(self, bucket: Bucket, sources: Sources, prior: float, token: int) -> None:
        shares = [
            weight * probabilities[tokens.index(token)] if token in tokens else 0.0
            for weight, (tokens, probabilities) in self.weigh(bucket, sources, prior)
        ]
        total = sum(shares) + 1e-3  # a token that every source found very unlikely is nobody's hit
        for (name, (_, probabilities)), share in zip(sources.items(), shares, strict=True):
            hits, attempts = self.tallies.get((bucket, name), (0.0, 0.0))
            fade = 1 - 1 / MOST_COUNT
            self.tallies[bucket, name] = (hits * fade + share / total, attempts * fade + sum(probabilities))

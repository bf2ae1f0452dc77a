"""How often each kind of evidence is right, learned from the tokens that are emitted."""

from ...core.top_k import TopK

Sources = dict[str, TopK]  # by kind
Bucket = tuple[int, ...]
PRIOR_TRIALS = 4.0
MOST_TRIALS = 256.0  # older experience fades, so the rates follow a change of task or temperature


class MixtureWeights:
    """The weights of a mixture of predictions, fitted by online expectation-maximisation.

    There is one set for each situation, since a short match deserves less trust beside a long one.
    They sum to less than 1: the rest is the chance of a token that no evidence named.
    """

    def __init__(self) -> None:
        self.tallies: dict[tuple[Bucket, str], tuple[float, float]] = {}  # hits and trials

    def weigh(self, situation: Bucket, evidence: Sources, prior: float) -> list[tuple[float, TopK]]:
        """`prior` is the assumed chance that any of the evidence is right, until counts take over."""
        start = PRIOR_TRIALS * prior / max(len(evidence), 1)
        weighed = []
        for kind, prediction in evidence.items():
            hits, trials = self.tallies.get((situation, kind), (0.0, 0.0))
            weighed.append(((hits + start) / (trials + PRIOR_TRIALS), prediction))
        return weighed

    def learn(self, situation: Bucket, evidence: Sources, prior: float, token: int) -> None:
        shares = [
            weight * probabilities[tokens.index(token)] if token in tokens else 0.0
            for weight, (tokens, probabilities) in self.weigh(situation, evidence, prior)
        ]
        total = sum(shares) + 1e-3  # a token that was all but ruled out is no hit
        for (kind, (_, probabilities)), share in zip(evidence.items(), shares, strict=True):
            hits, trials = self.tallies.get((situation, kind), (0.0, 0.0))
            fade = 1 - 1 / MOST_TRIALS
            self.tallies[situation, kind] = (hits * fade + share / total, trials * fade + sum(probabilities))

"""How often a drafted token is accepted, by its rank and the drafter's confidence."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from ..core.top_k import NO_TOKENS, TopK
from ..core.tree import TokenPath
from ..utils.pickles import copy_attributes, restore_attributes


class AcceptanceRates:
    """Corrects a drafter's own probabilities by what has been accepted, so that they can be weighed against time."""

    FADE = 1 - 1 / 256
    FLOOR = 0.02  # processors can favour what the drafter rules out, and a rate of 0 could never rise

    __getstate__ = copy_attributes

    def __init__(self) -> None:
        self._tallies: dict[tuple[int, int], tuple[float, float]] = {}  # by bucket: hits, and the hits expected

    @property
    def has_hits(self) -> bool:
        return sum(hits for hits, _ in list(self._tallies.values())) > 0.5

    def candidates(self, predicted: TopK) -> list[tuple[int, float]]:
        tokens, corrected = predicted[0], [self._corrected(*one) for one in enumerate(predicted[1])]
        if self._first_choice_fails():
            return sorted(zip(tokens, corrected, strict=True), key=lambda child: -child[1])
        # Otherwise the drafter's own order stands, or two early misses would make a chain follow its second choice.
        return list(zip(tokens, sorted(corrected, reverse=True), strict=True))

    def learn(self, predicted: Mapping[TokenPath, TopK], emitted: Sequence[int]) -> None:
        """From a round's predictions after each path, and the tokens that it emitted."""
        for depth, right in enumerate(emitted):
            tokens, probabilities = predicted.get(tuple(emitted[:depth]), NO_TOKENS)
            for rank, (token, probability) in enumerate(zip(tokens, probabilities, strict=True)):
                bucket = self._bucket(rank, probability)
                hits, expected = self._tallies.get(bucket, (0.0, 0.0))
                self._tallies[bucket] = (
                    hits * self.FADE + (token == right),
                    expected * self.FADE + max(probability, self.FLOOR),
                )

    def _corrected(self, rank: int, probability: float) -> float:
        hits, expected = self._tallies.get(self._bucket(rank, probability), (0.0, 0.0))
        return min(max(probability, self.FLOOR) * (hits + 1) / (expected + 1), 0.99)

    def _first_choice_fails(self) -> bool:
        """Whether it misses more often than luck would explain, as when a processor bans it."""
        firsts = [tally for (rank, _), tally in list(self._tallies.items()) if rank == 0]
        return sum(expected for _, expected in firsts) > 4 * (sum(hits for hits, _ in firsts) + 1)

    @staticmethod
    def _bucket(rank: int, probability: float) -> tuple[int, int]:
        return min(rank, 2), min(int(probability * 5), 4)


class RankRates:
    """Acceptance by rank alone. It shapes sampled trees, whose shape must not depend on the sampled tokens."""

    FADE = 1 - 1 / 256
    PRIOR = (0.6, 0.12, 0.06, 0.035, 0.02, 0.015, 0.01, 0.008)
    PRIOR_WEIGHT = 6

    __setstate__ = restore_attributes

    def __init__(self) -> None:
        self._hits, self._attempts = [0.0] * len(self.PRIOR), [0.0] * len(self.PRIOR)

    def probabilities(self) -> list[float]:
        """They never rise with the rank."""
        rates = [
            (hits + self.PRIOR_WEIGHT * prior) / (attempts + self.PRIOR_WEIGHT)
            for hits, attempts, prior in zip(self._hits, self._attempts, self.PRIOR, strict=True)
        ]
        return list(accumulate(rates, min))

    def learn(self, children: Sequence[int], emitted: int) -> None:
        for rank, token in enumerate(children):
            self._hits[rank] = self._hits[rank] * self.FADE + (token == emitted)
            self._attempts[rank] = self._attempts[rank] * self.FADE + 1

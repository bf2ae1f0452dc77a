"""How often a drafted token is accepted, by its rank and the drafter's confidence."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from ..core.tree import TokenPath

Offers = Sequence[tuple[int, float]]  # tokens, likeliest first, with the drafter's probabilities


class AcceptanceRates:
    FADE = 1 - 1 / 256
    FLOOR = 0.02  # processors can favour what the drafter rules out, and a rate of 0 could never rise

    def __init__(self) -> None:
        self._tallies: dict[tuple[int, int], tuple[float, float]] = {}  # hits, and the hits expected

    def children(self, offers: Offers) -> list[tuple[int, float]]:
        tokens = [token for token, _ in offers]
        chances = [self._chance(rank, probability) for rank, (_, probability) in enumerate(offers)]
        if self._first_choice_fails():
            return sorted(zip(tokens, chances, strict=True), key=lambda child: -child[1])
        # Otherwise the drafter's own order stands, or two early misses would make a chain follow its second choice.
        return list(zip(tokens, sorted(chances, reverse=True), strict=True))

    def learn_along(self, offers: Mapping[TokenPath, Offers], emitted: Sequence[int]) -> None:
        """From a round's offers after each path, and the tokens that it emitted."""
        for depth, token in enumerate(emitted):
            self._learn(offers.get(tuple(emitted[:depth]), ()), token)

    def _learn(self, offers: Offers, emitted: int) -> None:
        for rank, (token, probability) in enumerate(offers):
            kind = self._kind(rank, probability)
            hits, expected = self._tallies.get(kind, (0.0, 0.0))
            hoped = max(probability, self.FLOOR)
            self._tallies[kind] = (hits * self.FADE + (token == emitted), expected * self.FADE + hoped)

    def _chance(self, rank: int, probability: float) -> float:
        hits, expected = self._tallies.get(self._kind(rank, probability), (0.0, 0.0))
        return min(max(probability, self.FLOOR) * (hits + 1) / (expected + 1), 0.99)

    def _first_choice_fails(self) -> bool:
        """More than luck would explain, as when a processor bans it."""
        firsts = [tally for (rank, _), tally in list(self._tallies.items()) if rank == 0]
        return sum(expected for _, expected in firsts) > 4 * (sum(hits for hits, _ in firsts) + 1)

    @staticmethod
    def _kind(rank: int, probability: float) -> tuple[int, int]:
        return min(rank, 2), min(int(probability * 5), 4)


class RankRates:
    """By rank alone. They shape trees of drawn tokens, which must not depend on what is drawn."""

    FADE = 1 - 1 / 256
    PRIOR = (0.6, 0.12, 0.06, 0.035, 0.02, 0.015, 0.01, 0.008)
    PRIOR_WEIGHT = 6

    def __init__(self) -> None:
        self._hits, self._trials = [0.0] * len(self.PRIOR), [0.0] * len(self.PRIOR)

    def chances(self) -> list[float]:
        """They never rise with the rank."""
        rates = [
            (hits + self.PRIOR_WEIGHT * prior) / (trials + self.PRIOR_WEIGHT)
            for hits, trials, prior in zip(self._hits, self._trials, self.PRIOR, strict=True)
        ]
        return list(accumulate(rates, min))

    def learn(self, children: Sequence[int], emitted: int) -> None:
        for rank, token in enumerate(children):
            self._hits[rank] = self._hits[rank] * self.FADE + (token == emitted)
            self._trials[rank] = self._trials[rank] * self.FADE + 1

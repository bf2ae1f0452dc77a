"""How often a match is right about the next token, by its source, its kind and its length."""

from ...utils.pickles import copy_attributes
from .matches import DOCUMENT, EDITED, FOUND, JUMPED, PREDICTION, RESUMED, SKIPS, TEXT, Match

Bucket = tuple[str, str, int]
# For sizes of 0, 1, 2 to 3, 4 to 7 and so on. The size is a match's `times` or `gap` if it has one, or else its length.
_FOUND_IN = {
    TEXT: (0.0, 0.0, 0.0, 0.0, 0.945, 0.98, 0.99),
    PREDICTION: (0.0, 0.1, 0.5, 0.85, 0.95, 0.98, 0.985, 0.99),
    DOCUMENT: (0.0, 0.05, 0.3, 0.7, 0.9, 0.96, 0.98, 0.99),
}
_OTHERS = {
    JUMPED: (0.0, 0.3, 0.75, 0.92, 0.97, 0.985, 0.99),
    RESUMED: (0.5, 0.85, 0.94, 0.97, 0.98, 0.985, 0.99),
    EDITED: (0.0, 0.45, 0.88, 0.96),
    SKIPS[0]: (0.0, 0.25, 0.2, 0.1, 0.03),
    SKIPS[1]: (0.0, 0.45, 0.25, 0.1, 0.03),
    SKIPS[2]: (0.0, 0.2, 0.25, 0.1, 0.03),
    SKIPS[3]: (0.0, 0.15, 0.2, 0.1, 0.03),
}
PRIOR_MISSES = 2.0  # a prior weighs as much as the trials that it takes to miss so often
FADE = 1 - 1 / 512
HIGHEST = 0.997


class MatchRates:
    """A drafter has one, and each sequence has one that starts from it, since a task may be unlike the earlier ones.

    Threads share the drafter's without a lock: each entry is replaced whole, so at worst an update is lost.
    """

    __getstate__ = copy_attributes

    def __init__(self, shared: "MatchRates | None" = None) -> None:
        self._shared = shared
        self._tallies: dict[Bucket, tuple[float, float]] = {}  # hits and attempts, with those of the prior

    def of(self, match: Match) -> float:
        hits, attempts = self._tally(_bucket(match))
        return min(hits / attempts, HIGHEST)

    def learn(self, match: Match, was_right: bool) -> None:
        hits, attempts = self._tally(bucket := _bucket(match))
        self._tallies[bucket] = hits * FADE + was_right, attempts * FADE + 1
        if self._shared is not None and match.source.name != PREDICTION:  # one says nothing about the next call's
            self._shared.learn(match, was_right)

    def _tally(self, bucket: Bucket) -> tuple[float, float]:
        if (tally := self._tallies.get(bucket)) is None:
            if self._shared is None:
                name, kind, size = bucket
                priors = _FOUND_IN[name] if kind == FOUND else _OTHERS[kind]
                prior = priors[min(size, len(priors) - 1)]
            else:
                hits, attempts = self._shared._tally(bucket)
                prior = min(hits / attempts, HIGHEST)
            weight = PRIOR_MISSES / (1 - prior)
            tally = self._tallies[bucket] = prior * weight, weight
        return tally


def _bucket(match: Match) -> Bucket:
    return match.source.name, match.kind, min((match.times or match.gap or match.length).bit_length(), 7)

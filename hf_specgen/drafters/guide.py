"""Joins what a sequence copies, what its grammar allows, and its drafter's candidates."""

from collections.abc import Iterable, Sequence
from operator import itemgetter

from ..core.constraint import Constraint, Legal
from ..core.draft_budget import Candidates
from ..core.tree import TokenPath
from .copying import Copier

SURE = 0.95
LONG_RUN = 24  # of sure tokens; they are not counted any further
EXPECTED = 0.9  # the probability that forced text is spelled with the longest token
Pairs = list[tuple[int, float]]


class SequenceGuide:
    def __init__(self, copier: Copier | None, constraints: Sequence[Constraint]) -> None:
        self._copier, self._constraints = copier, constraints
        # These two last for one round.
        self._known: dict[TokenPath, Pairs] = {}
        self._sure_length: int | None = None

    @property
    def sure_length(self) -> int:
        if self._sure_length is None:
            path: TokenPath = ()
            while len(path) < LONG_RUN and (sure := self.sure(path)):
                path = (*path, sure[0][0])
            self._sure_length = len(path)
        return self._sure_length

    def covers(self, path: TokenPath) -> bool:
        return bool(self._constraints) or (self._copier is not None and self._copier.covers(path))

    def sure(self, path: TokenPath) -> Pairs | None:
        if not self.covers(path):
            return None
        if (known := self._known.get(path)) is None:
            known = self._known[path] = self._legal(path, self._copied(path))
        return known if known and known[0][1] >= SURE else None

    def merged(self, path: TokenPath, own: Candidates) -> Candidates:
        if copied := self._copied(path):
            own = _with_copies(copied, own)
        return self._legal(path, list(own)) if self._constraints else own

    def advance(self, tokens: Sequence[int]) -> None:
        self._known, self._sure_length = {}, None
        if self._copier is not None:
            self._copier.advance(tokens)
        for constraint in self._constraints:
            constraint.advance(tokens)

    def _copied(self, path: TokenPath) -> Pairs:
        return [] if self._copier is None else self._copier.candidates(path)

    def _legal(self, path: TokenPath, candidates: Pairs) -> Pairs:
        rules = [legal for one in self._constraints if (legal := one.legal(path)) is not None]
        for legal in rules:
            candidates = _within(legal, candidates)
        return [pair for pair in candidates if all(legal.allows(pair[0]) for legal in rules[:-1])]


def _with_copies(copied: Pairs, own: Candidates) -> Pairs:
    """A copied token gets the higher of its two estimates. The drafter's other tokens share what is left."""
    others = dict(own)
    agreed = [others.pop(token, 0.0) for token, _ in copied]
    merged = [(token, max(share, own)) for (token, share), own in zip(copied, agreed, strict=True)]
    left = max(1 - sum(share for _, share in merged), 0.0) / max(1 - sum(agreed), sum(others.values()), 1e-9)
    return _likeliest_first([*merged, *((token, share * left) for token, share in others.items())])


def _within(legal: Legal, candidates: Pairs) -> Pairs:
    """The legal tokens take over the probability of the banned ones."""
    if len(legal.few) == 1:
        return [(legal.few[0], 1.0)]
    kept = {token: share for token, share in candidates if legal.allows(token)}
    named = sum(kept.values())
    unnamed = max(1 - sum(share for _, share in candidates), 0.02)
    if legal.few:  # most of the tokens that nobody has named are banned too
        unnamed *= 0.5
        kept = {token: kept.get(token, 0.0) + unnamed / len(legal.few) for token in legal.few}
    scale = 1 / (named + unnamed)
    if legal.expected is not None:
        scale *= 1 - EXPECTED
        kept[legal.expected] = kept.get(legal.expected, 0.0) + EXPECTED / scale
    return _likeliest_first((token, share * scale) for token, share in kept.items())


def _likeliest_first(pairs: Iterable[tuple[int, float]]) -> Pairs:
    return sorted(pairs, key=itemgetter(1), reverse=True)

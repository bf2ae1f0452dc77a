"""What followed each short context: in the text, and in the target's predictions."""

from collections import Counter
from collections.abc import Iterable
from operator import itemgetter

from ...core.top_k import TopK
from ...hf.config import shallow_copy
from ...utils.pickles import copy_attributes

NGram = tuple[int, ...]


def blend(parts: Iterable[tuple[float, TopK]], keep: int) -> list[tuple[int, float]]:
    """The `keep` likeliest tokens of a weighted sum of predictions."""
    mixed: dict[int, float] = {}
    for weight, (tokens, probabilities) in parts:
        for token, probability in zip(tokens, probabilities, strict=True):
            mixed[token] = mixed.get(token, 0.0) + weight * probability
    return sorted(mixed.items(), key=itemgetter(1), reverse=True)[:keep]


def as_top_k(pairs: list[tuple[int, float]]) -> TopK:
    return tuple([token for token, _ in pairs]), tuple([probability for _, probability in pairs])


class ContextTable:
    """A running average of next tokens for each suffix of the given lengths.

    It holds at most `capacity` entries, in two halves: when the newer is full the older is dropped.
    Entries are replaced whole and only copies are iterated over, so threads need no lock.
    """

    __getstate__ = copy_attributes

    def __init__(self, lengths: tuple[int, ...], keep: int, rate: float, capacity: int) -> None:
        self.lengths = lengths
        self._keep, self._rate, self._half = keep, rate, capacity // 2
        self._newer: dict[NGram, TopK] = {}
        self._older: dict[NGram, TopK] = {}

    def __len__(self) -> int:
        return len(self._newer) + len(self._older)

    def entries(self) -> dict[NGram, TopK]:
        """A copy, oldest first."""
        return self._older | self._newer

    def fill(self, entries: dict[NGram, TopK]) -> None:
        """Start from the newest of these entries that fit."""
        items = list(entries.items())[-2 * self._half :]
        self._older, self._newer = dict(items[: self._half]), dict(items[self._half :])

    def fork(self) -> "ContextTable":
        """An independent copy. The older half is never written to, so it can be shared."""
        return shallow_copy(self, _newer=dict(self._newer))

    def matches(self, context: NGram) -> list[TopK]:
        """The entries for the suffixes of `context`, from the shortest up to the first unknown one."""
        found = []
        for length in self.lengths:
            key = context[-length:]
            if len(key) < length or (entry := self._newer.get(key) or self._older.get(key)) is None:
                break
            found.append(entry)
        return found

    def add(self, context: NGram, news: TopK) -> None:
        for length in self.lengths:
            if len(key := context[-length:]) < length:
                break
            known = self._newer.get(key) or self._older.get(key)
            if len(self._newer) >= self._half:
                self._older, self._newer = self._newer, {}
            if known is None or known == news:
                self._newer[key] = news
            else:
                self._newer[key] = as_top_k(blend([(1 - self._rate, known), (self._rate, news)], self._keep))


class FrequentTokens:
    """The commonest tokens of all text so far, for when no context matches."""

    __getstate__ = copy_attributes

    def __init__(self, keep: int) -> None:
        self.prediction: TopK = ((), ())
        self._keep = keep
        self.counts: Counter[int] = Counter()

    def add(self, tokens: list[int] | dict[int, int]) -> None:
        self.counts.update(tokens)
        top, counts = self.prediction[0], self.counts
        if len(top) == self._keep and all(counts[token] < counts[top[-1]] for token in tokens):
            return
        best = sorted([(counts[token], token) for token in {*top, *tokens}], reverse=True)[: self._keep]
        total = sum([count for count, _ in best])
        self.prediction = as_top_k([(token, count / total) for count, token in best])

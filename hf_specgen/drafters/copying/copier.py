"""Follows the texts that one sequence copies from, and says what they would go on with."""

from collections import deque
from collections.abc import Iterator, Sequence
from operator import itemgetter

from ...core.protocols import DraftRequest
from ...core.suffix_array import SEPARATOR
from ...core.tree import TokenPath
from .automaton import Suffix, SuffixAutomaton
from .documents import Documents
from .matches import DOCUMENT, EDITED, FOUND, JUMPED, PREDICTION, RESUMED, TEXT, Break, Edit, Match, Source
from .rates import MatchRates
from .resuming import edit_before, is_recent, matches_after

# Of a match that a search finds. Retrieval's tables know more about shorter ones in the text. A prediction's count
# only once something has been copied from it, so that a wrong one does not crowd out better drafts.
SHORTEST = {TEXT: 8, PREDICTION: 4, DOCUMENT: 1}
LONG_COPY = {TEXT: 20, DOCUMENT: 20, PREDICTION: 8}  # tokens, after which a mismatch is taken for an edit
CONFIRMED = 3  # tokens that match after an edit
SETTLED = 32  # a match of this length is followed without looking around the breaks
MOST_MATCHES, MOST_BREAKS = 7, 2
LEAST_RATE = 0.04
Guess = tuple[float, int, Match]  # how often such a match is right, and the token that it expects


class Copier:
    def __init__(self, request: DraftRequest, documents: Documents, rates: MatchRates, from_text: bool) -> None:
        """Only with `from_text` does it copy from the sequence's own text."""
        self._rates, self._automaton = MatchRates(rates), SuffixAutomaton() if from_text else None
        self._text = [] if self._automaton is None else self._automaton.tokens
        self._own = Source(TEXT, self._text)
        self._indexes = [(index, Source(DOCUMENT, index.tokens)) for index in documents.indexes]
        self._breaks: deque[Break] = deque(maxlen=MOST_BREAKS)
        self._edits: dict[int, Edit] = {}  # by the first token that each deletes
        encoded = (request.encoder_inputs or {}).get("inputs")  # summaries copy from the encoder's text
        has_ids = encoded is not None and not encoded.is_floating_point()
        for token in [*(encoded[0].tolist() if encoded is not None and has_ids else ()), SEPARATOR, *request.prompt]:
            self._append(token)
        self._by_path: dict[TokenPath, list[Guess]] = {}  # these two last for one round
        self._suffixes: dict[TokenPath, Suffix] = {}
        self._shortest = dict(SHORTEST)
        start = []
        if request.prediction is not None:
            self._indexes.append((request.prediction, source := Source(PREDICTION, request.prediction.tokens)))
            self._breaks.append(Break(source, 1, len(self._text), is_start=True))
            start = [Match(source, 1, 0, RESUMED, self._breaks[0])]
        self._start_round(start)

    def covers(self, path: TokenPath) -> bool:
        return bool(self._guesses_after(path))

    def candidates(self, path: TokenPath) -> list[tuple[int, float]]:
        """Each match shares out only what the better ones leave."""
        if not (guesses := self._guesses_after(path)):
            return []
        found: dict[int, float] = {}
        left = 1.0
        for rate, token, _ in guesses:
            if rate > LEAST_RATE and token != SEPARATOR and token not in found:
                found[token], left = left * rate, left * (1 - rate)
        return sorted(found.items(), key=itemgetter(1), reverse=True)

    def advance(self, tokens: Sequence[int]) -> None:
        """The sequence has emitted these."""
        guesses = self._guesses_after(())
        matches: list[Match] = []
        for index, token in enumerate(tokens):
            guesses = self._guesses(matches, ()) if index else guesses
            self._learn(guesses, token)
            self._note_edits(guesses, token)
            self._append(token)
            matches = [self._checked(match.advanced()) for _, expected, match in guesses if expected == token]
            matches = matches or self._in_text(())
        self._start_round(matches)

    def _append(self, token: int) -> None:
        (self._text.append if self._automaton is None else self._automaton.add)(token)

    def _start_round(self, followed: list[Match]) -> None:
        matches = list(followed)
        breaks = [] if any(one.length >= SETTLED for one in followed) else list(self._breaks)
        left = {at.source for at in breaks if is_recent(at, self._text)}
        for match in self._searched(breaks):
            matches.append(match._replace(kind=JUMPED) if match.kind == FOUND and match.source in left else match)
        best: dict[tuple[Source, int], Match] = {}
        for match in sorted(matches, key=self._rate, reverse=True):
            best.setdefault((match.source, match.position), match)
        self._by_path, self._suffixes = {(): self._guesses(list(best.values())[:MOST_MATCHES], ())}, {}

    def _searched(self, breaks: list[Break]) -> Iterator[Match]:
        for at in breaks:
            yield from matches_after(at, self._text) if len(self._text) > at.text_length else ()
        if self._automaton is not None and (repeated := self._automaton.repeated).length:
            yield Match(self._own, repeated.end, repeated.length)
        for index, source in self._indexes:
            yield from (Match(source, *found) for found in index.longest_matches(self._text))

    def _guesses_after(self, path: TokenPath) -> list[Guess]:
        if (guesses := self._by_path.get(path)) is None:
            matches = [match.advanced() for _, token, match in self._guesses_after(path[:-1]) if token == path[-1]]
            matches = matches or self._in_text(path)
            guesses = self._by_path[path] = self._guesses(matches, path) if matches else []
        return guesses

    def _in_text(self, path: TokenPath) -> list[Match]:
        """A drafter's own tokens may lead into a long match."""
        if self._automaton is None:
            return []
        suffix = self._suffix_after(self._automaton, path)
        return [Match(self._own, suffix.end, suffix.length)] if suffix.length >= SHORTEST[TEXT] else []

    def _suffix_after(self, automaton: SuffixAutomaton, path: TokenPath) -> Suffix:
        if not path:
            return automaton.repeated
        if path not in self._suffixes:
            self._suffixes[path] = automaton.after(self._suffix_after(automaton, path[:-1]), path[-1])
        return self._suffixes[path]

    def _guesses(self, matches: list[Match], path: TokenPath) -> list[Guess]:
        """The best first, but an earlier edit comes before the text that it would change."""
        guesses: list[Guess] = []
        edited: list[Guess] = []
        for match in matches:
            tokens, position = match.source.tokens, match.position
            if match.inserted:
                token = match.inserted[0]
            elif position < len(tokens):
                token = tokens[position]
            else:  # text that repeats itself runs on into its own drafts
                ahead = position - len(tokens)
                token = path[ahead] if match.source is self._own and ahead < len(path) else SEPARATOR
            if token == SEPARATOR and not _is_long_copy(match):  # a long one goes on, to leave a break
                continue
            guesses.append((self._rate(match), token, match))
            if (edit := self._edits.get(token)) is not None and not edited and _applies(edit, match):
                again = Match(match.source, position + len(edit.deleted), match.length, EDITED, None, *edit[1:])
                edited.append((self._rate(again), edit.inserted[0], again))
        return edited + (sorted(guesses, key=itemgetter(0), reverse=True) if len(guesses) > 1 else guesses)

    def _rate(self, match: Match) -> float:
        is_short = match.kind == FOUND and match.length < self._shortest[match.source.name]
        return 0.0 if is_short else self._rates.of(match)

    def _learn(self, guesses: list[Guess], token: int) -> None:
        tried = set()
        for rate, expected, match in guesses:
            if rate and expected != SEPARATOR and expected not in tried and token not in tried:  # as in `candidates`
                tried.add(expected)
                self._rates.learn(match, expected == token)

    def _note_edits(self, guesses: list[Guess], token: int) -> None:
        """An edit that is not made again is forgotten. A long copy that ends leaves a break."""
        if not guesses:
            return
        _, expected, match = guesses[0]
        if match.kind == EDITED:
            first = next(first for first, edit in self._edits.items() if edit.inserted is match.inserted)
            edit = self._edits.pop(first)
            if expected == token:
                self._edits[first] = edit._replace(times=edit.times + 1)
                return
        copies = [(expected, match) for _, expected, match in guesses if _is_long_copy(match)]
        if copies and copies[0][0] != token:
            source, position = copies[0][1][:2]
            self._breaks.append(Break(source, position, len(self._text)))
            if source.name == PREDICTION:
                self._shortest[PREDICTION] = 1

    def _checked(self, match: Match) -> Match:
        """Once a copy has clearly been resumed, its break is forgotten, and its edit is expected to come again."""
        if (origin := match.origin) is None or match.length < CONFIRMED:
            return match
        if origin in self._breaks:
            self._breaks.remove(origin)
            if (edit := edit_before(match, self._text)) is not None:
                self._edits[edit.deleted[0]] = edit
        return match._replace(origin=None)


def _is_long_copy(match: Match) -> bool:
    if match.kind in (FOUND, JUMPED):
        return match.length >= LONG_COPY[match.source.name]
    return match.kind == RESUMED and match.origin is None


def _applies(edit: Edit, match: Match) -> bool:
    end = match.position + len(edit.deleted)
    return (
        not match.inserted and _is_long_copy(match) and tuple(match.source.tokens[match.position : end]) == edit.deleted
    )

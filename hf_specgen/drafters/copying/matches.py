"""Places from which a sequence may be copying."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

TEXT, PREDICTION, DOCUMENT = "text", "prediction", "document"
# How a match came about: by a search, by one just after a break, by going on near a break, or by repeating an edit.
FOUND, JUMPED, RESUMED, EDITED = "found", "jumped", "resumed", "edited"
SKIPS = ("skips none", "skips one", "skips two", "skips three")  # guesses that the copy goes on so far after its break


@dataclass(frozen=True, eq=False)
class Source:
    name: str
    tokens: Sequence[int]


@dataclass(frozen=True, eq=False)
class Break:
    """Where a long copy ended."""

    source: Source
    position: int  # of the first token that was not copied
    text_length: int  # before the token that came instead
    is_start: bool = False  # it is the start of a prediction, of which nothing has been copied yet


class Edit(NamedTuple):
    deleted: tuple[int, ...]
    inserted: tuple[int, ...]
    times: int  # that it has been made


class Match(NamedTuple):
    source: Source
    position: int  # of the next token to copy
    length: int  # of the matching text before it
    kind: str = FOUND
    origin: Break | None = None  # until enough has matched to be sure that the copy was resumed here
    inserted: tuple[int, ...] = ()  # what an edit puts before the next copied token
    times: int = 0  # that this edit has been made
    gap: int = 0  # for a skip: the tokens since the break

    def advanced(self) -> "Match":
        kind = self.kind if self.kind in (FOUND, JUMPED) else RESUMED
        position = self.position + (not self.inserted)
        return Match(self.source, position, self.length + 1, kind, self.origin, self.inserted[1:])

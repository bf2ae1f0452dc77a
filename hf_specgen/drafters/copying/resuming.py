"""Finds the place again after a copy has broken off."""

from collections.abc import Iterator, Sequence

from ...core.suffix_array import common_suffix
from .matches import RESUMED, SKIPS, Break, Edit, Match

WINDOW = 256  # tokens after a break, in which a match is preferred to an equally long one elsewhere
NEAR = 16  # the most tokens that an ordinary edit deletes, or inserts
AT_ONCE = 2  # after a longer insertion, a copy goes on within so many tokens of its break
LONGEST_EDIT = 8


def is_recent(at: Break, text: Sequence[int]) -> bool:
    return len(text) - at.text_length <= NEAR and not at.is_start


def matches_after(at: Break, text: Sequence[int]) -> Iterator[Match]:
    """The best match soon after the break, and guesses for the case that the edit has only just ended."""
    source, gap = at.source, len(text) - at.text_length
    is_fresh = is_recent(at, text)
    window = source.tokens[at.position : min(at.position + WINDOW, len(source.tokens) - 1)]
    ends = [at.position + offset + 1 for offset, token in enumerate(window) if token == text[-1]]
    if lengths := {end: common_suffix(text, source.tokens, end) for end in ends}:
        end = max(ends, key=lengths.__getitem__)
        is_near = end - lengths[end] - at.position <= (NEAR if is_fresh else AT_ONCE)
        found = Match(source, end, lengths[end])
        yield found._replace(kind=RESUMED, origin=at) if is_near else found
    if is_fresh:
        for skipped, kind in enumerate(SKIPS):
            yield Match(source, at.position + skipped, 0, kind, at, gap=gap)


def edit_before(match: Match, text: Sequence[int]) -> Edit | None:
    """What replaced what between a break and this match, which resumes the copy. None unless both are short."""
    assert match.origin is not None
    deleted = tuple(match.source.tokens[match.origin.position : match.position - match.length])
    inserted = tuple(text[match.origin.text_length : len(text) - match.length])
    is_short = 0 < len(deleted) <= LONGEST_EDIT and 0 < len(inserted) <= LONGEST_EDIT
    return Edit(deleted, inserted, 1) if is_short and deleted[0] != inserted[0] else None

"""Lets drafts try tokens on copies of a grammar's state."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..core.constraint import Legal
from ..core.tree import TokenPath


class Matcher(Protocol):
    """A grammar's state after some tokens. It never changes."""

    def after(self, token: int) -> "Matcher | None":
        """None if the token is banned, or ends the text."""

    def legal(self) -> Legal | None:
        """None if the grammar has failed."""


class MatcherConstraint:
    def __init__(self, matcher: Matcher | None) -> None:
        self._matchers: dict[TokenPath, Matcher | None] = {(): matcher}  # these two last for one round
        self._legal: dict[TokenPath, Legal | None] = {}

    def legal(self, path: TokenPath) -> Legal | None:
        if path not in self._legal:
            matcher = self._after(path)
            self._legal[path] = None if matcher is None else matcher.legal()
        return self._legal[path]

    def advance(self, tokens: Sequence[int]) -> None:
        self._matchers, self._legal = {(): self._after(tuple(tokens))}, {}

    def _after(self, path: TokenPath) -> Matcher | None:
        if path not in self._matchers:
            parent = self._after(path[:-1])
            self._matchers[path] = None if parent is None else parent.after(path[-1])
        return self._matchers[path]


def unpacked(bitmask: Any) -> NDArray[np.bool_]:
    """Both libraries keep one bit for each token, lowest first."""
    return np.unpackbits(np.frombuffer(bitmask, np.uint8), bitorder="little").view(np.bool_)

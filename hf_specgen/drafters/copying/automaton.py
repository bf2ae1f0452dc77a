"""Knows the longest suffix of a growing text that has occurred before."""

from typing import NamedTuple


class Suffix(NamedTuple):
    """The longest suffix of some text that occurs in the automaton's."""

    state: int
    length: int
    end: int  # a position after one of its occurrences


class SuffixAutomaton:
    """As in SAM decoding (arXiv 2411.10666). A state is a set of substrings that end at the same positions."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._next: list[dict[int, int]] = [{}]
        self._links = [-1]  # the state of the longest suffix that also ends elsewhere
        self._lengths = [0]  # of a state's longest substring
        self._ends = [0]  # a position after one of its occurrences
        self._last = 0
        self.repeated = Suffix(0, 0, 0)  # of the whole text, with an occurrence before its end

    def add(self, token: int) -> None:
        following, links, lengths = self._next, self._links, self._lengths
        self.tokens.append(token)
        state, new = self._last, self._new_state({}, 0, len(self.tokens), len(self.tokens))
        while state >= 0 and token not in following[state]:
            following[state][token] = new
            state = links[state]
        if state >= 0:
            links[new] = known = following[state][token]
            if lengths[known] > lengths[state] + 1:  # its shorter substrings now end in one more place than the others
                clone = self._new_state(dict(following[known]), links[known], lengths[state] + 1, self._ends[known])
                links[known] = links[new] = clone
                while state >= 0 and following[state].get(token) == known:
                    following[state][token] = clone
                    state = links[state]
        self._last, self.repeated = new, Suffix(links[new], lengths[links[new]], self._ends[links[new]])
        self._ends[links[new]] = len(self.tokens)  # a later match then copies from the newer occurrence

    def after(self, suffix: Suffix, token: int) -> Suffix:
        """For a text that goes on with a draft, which is not added."""
        state, length, _ = suffix
        while (following := self._next[state].get(token)) is None:
            if not state:
                return Suffix(0, 0, 0)
            state = self._links[state]
            length = self._lengths[state]
        return Suffix(following, length + 1, self._ends[following])

    def _new_state(self, following: dict[int, int], link: int, length: int, end: int) -> int:
        self._next.append(following)
        self._links.append(link)
        self._lengths.append(length)
        self._ends.append(end)
        return len(self._next) - 1

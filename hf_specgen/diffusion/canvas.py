"""The answer of one row, as it is filled in."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from .policies import Guess


@dataclass(frozen=True)
class Canvas:
    """An answer in which some positions still hold the mask token. Blocks are filled from left to right."""

    tokens: tuple[int, ...]
    mask: int
    ends: frozenset[int]
    block_size: int

    def revealing(self, guesses: Iterable[Guess]) -> "Canvas":
        tokens = list(self.tokens)
        for guess in guesses:
            tokens[guess.position] = guess.token
        return replace(self, tokens=tuple(tokens))

    @cached_property
    def text(self) -> tuple[int, ...]:
        """The tokens that are final: those before the first mask, up to and including an end token."""
        for position, token in enumerate(self.tokens):
            if token == self.mask or token in self.ends:
                return self.tokens[: position + (token != self.mask)]
        return self.tokens

    @property
    def is_finished(self) -> bool:
        return len(self.text) == len(self.tokens) or not self.ends.isdisjoint(self.text[-1:])

    @property
    def block_start(self) -> int:
        return len(self.text) - len(self.text) % self.block_size

    @property
    def open_positions(self) -> list[int]:
        """The masks of the first block that has any."""
        block = range(self.block_start, min(self.block_start + self.block_size, len(self.tokens)))
        return [position for position in block if self.tokens[position] == self.mask]

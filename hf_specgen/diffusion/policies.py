"""Unmasking policies, which choose the positions that one step reveals."""

from dataclasses import dataclass
from typing import NamedTuple

POLICIES = ("threshold", "one", "top-k", "local-leap")
LEAP_RADIUS, LEAP_THRESHOLD = 4, 0.75


class Guess(NamedTuple):
    """The model's likeliest token for one masked position, which counts from the end of the prompt."""

    position: int
    token: int
    confidence: float  # the token's probability


@dataclass(frozen=True)
class Policy:
    name: str = "threshold"
    threshold: float = 0.9
    tokens_per_step: int = 2  # for "top-k"

    def split(self, guesses: list[Guess]) -> tuple[list[Guess], list[Guess]]:
        """The guesses to reveal, which include the most confident, and the rest. Both lists are by confidence."""
        ranked = sorted(guesses, key=lambda guess: (-guess.confidence, guess.position))
        chosen = {guess.position for guess in (*ranked[:1], *self._also_revealed(ranked))}
        return [one for one in ranked if one.position in chosen], [one for one in ranked if one.position not in chosen]

    def _also_revealed(self, ranked: list[Guess]) -> list[Guess]:
        if self.name == "one":
            return []
        if self.name == "top-k":
            return ranked[: self.tokens_per_step]
        sure = [guess for guess in ranked if guess.confidence > self.threshold]
        if self.name == "threshold":
            return sure
        near = {guess.position + step for guess in sure for step in range(-LEAP_RADIUS, LEAP_RADIUS + 1)}
        return sure + [guess for guess in ranked if guess.position in near and guess.confidence >= LEAP_THRESHOLD]

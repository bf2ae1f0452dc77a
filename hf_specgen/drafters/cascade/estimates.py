"""What a cascade learns as it goes: how far to trust its draft model, and what a step of it costs.

Threads share both without a lock: each field is replaced whole, so at worst an update is lost.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import median

from ...core.top_k import TopK

RATE, FADE = 0.05, 1 / 64
LEAST_LOGIT = -8.0  # relative to the best: a larger margin says no more


@dataclass
class Reliability:
    """A softmax regression that turns the draft model's logits and retrieval's guesses into acceptance probabilities.

    A good draft model is right far more often than its own probabilities say, since it need only have the same argmax.
    """

    sharpness: float  # the weight of the draft model's logits
    retrieval: float  # the weight of retrieval's probabilities
    first_choice: float  # how often the likeliest candidate is right
    any_choice: float = 0.99  # how often any of them is

    def copy(self) -> "Reliability":
        return replace(self)

    def candidates(self, predicted: TopK, retrieved: Mapping[int, float]) -> list[tuple[int, float]]:
        shares = self._shares(_features(predicted, retrieved))
        return sorted(((token, share * self.any_choice) for token, share in shares.items()), key=lambda one: -one[1])

    def learn(self, predicted: TopK, retrieved: Mapping[int, float], emitted: int) -> None:
        shares = self._shares(features := _features(predicted, retrieved))
        self.any_choice += FADE * ((emitted in shares) - self.any_choice)
        self.first_choice += FADE * ((shares.get(emitted) == max(shares.values(), default=0)) - self.first_choice)
        if emitted in shares:
            logit, guess = (
                features[emitted][index] - sum(share * features[token][index] for token, share in shares.items())
                for index in (0, 1)
            )
            self.sharpness = max(self.sharpness + RATE * logit, 0.0)
            self.retrieval = max(self.retrieval + 4 * RATE * guess, 0.0)

    def drift_to(self, prior: "Reliability") -> None:
        """While the draft model does not run, the estimate returns to its prior, so that it is tried again."""
        self.first_choice += FADE / 16 * (prior.first_choice - self.first_choice)

    def _shares(self, features: dict[int, tuple[float, float]]) -> dict[int, float]:
        scores = {token: self.sharpness * logit + self.retrieval * guess for token, (logit, guess) in features.items()}
        best = max(scores.values(), default=0.0)
        odds = {token: math.exp(score - best) for token, score in scores.items()}
        total = sum(odds.values())
        return {token: one / total for token, one in odds.items()}


def _features(predicted: TopK, retrieved: Mapping[int, float]) -> dict[int, tuple[float, float]]:
    best = max(predicted[1], default=0.0)
    logits = {token: max(math.log(own / best), LEAST_LOGIT) for token, own in zip(*predicted, strict=True) if own > 0}
    unlisted = max(min(logits.values(), default=0.0) - 1, LEAST_LOGIT)
    return {token: (logits.get(token, unlisted), retrieved.get(token, 0.0)) for token in [*logits, *retrieved]}


@dataclass
class StepCost:
    """A step of n tokens takes `seconds × (1 + slope × (n - 1))`. Neighbouring steps see the same load."""

    seconds: float = 0.0  # 0 until a step has been timed
    slopes: tuple[float, ...] = (0.12,) * 5
    last: tuple[int, float] = (0, 0.0)

    @property
    def slope(self) -> float:
        return min(max(median(self.slopes), 0.02), 1.0)

    def of(self, tokens: int) -> float:
        return self.seconds * (1 + self.slope * (tokens - 1))

    def record(self, tokens: int, seconds: float) -> None:
        (other, before), self.last = self.last, (tokens, seconds)
        if other and other != tokens:  # the line through the last two timings
            per_token = (seconds - before) / (tokens - other)
            first = seconds - per_token * (tokens - 1)
            slope = per_token / first if first > 0 else 1.0
            self.slopes = (*self.slopes, slope)[-31:]
        own = seconds / (1 + self.slope * (tokens - 1))
        # It falls at once but rises slowly, since one step may have loaded a kernel or met a pause.
        is_news = not self.seconds or own < self.seconds / 2
        self.seconds = own if is_news else 0.8 * self.seconds + 0.2 * min(own, 2 * self.seconds)

    def fade(self) -> None:
        """Called in rounds without a step, so that a wrong estimate cannot rule steps out for good."""
        self.seconds *= 0.995

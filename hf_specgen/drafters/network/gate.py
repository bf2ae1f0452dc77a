"""Decides in which rounds a network that is merged with retrieval is worth running."""

from statistics import median_low

from ...core.draft_budget import DraftBudget

BUCKETS = 5
PRIOR_GAIN = 1.5  # tokens, where retrieval has no idea; it is high, so that a good network gets to show its worth
TIMES = 9
PRIOR_COUNT, MOST_COUNT = 3, 64


class NetworkGate:
    """Learns how many accepted tokens the network adds, by how sure retrieval is of the next token.

    Threads share it without a lock: at worst an update is lost.
    """

    def __init__(self) -> None:
        self._gains, self._seconds = [_prior(bucket) for bucket in range(BUCKETS)], 0.0
        self._times: tuple[float, ...] = ()
        self._counts = [PRIOR_COUNT] * BUCKETS

    def is_open(self, confidence: float, budget: DraftBudget) -> bool:
        bucket = _bucket(confidence)
        if budget.is_worth(self._gains[bucket], self._seconds):
            return True
        # Both estimates drift, so that a network that has stopped is tried again.
        self._gains[bucket] += max(_prior(bucket) - self._gains[bucket], 0.0) / 2048
        self._seconds *= 0.998
        return False

    def learn(self, confidence: float, gained: int, seconds: float) -> None:
        bucket = _bucket(confidence)
        self._counts[bucket] = min(self._counts[bucket] + 1, MOST_COUNT)
        self._gains[bucket] += (gained - self._gains[bucket]) / self._counts[bucket]
        # One pause of the process, or the first run's set-up, must not rule out many later rounds.
        self._times = (*self._times, seconds)[-TIMES:]
        self._seconds = median_low(self._times) if len(self._times) > 2 else 0.0


def _bucket(confidence: float) -> int:
    return min(int(confidence * BUCKETS), BUCKETS - 1)


def _prior(bucket: int) -> float:
    return PRIOR_GAIN * (1 - 0.75 * (bucket + 0.5) / BUCKETS)

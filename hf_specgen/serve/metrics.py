"""What /metrics shows. All of it is summed over the users."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from .protocol import Usage

SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
_TOKENS = {
    "prompt_tokens": "Tokens of prompts",
    "cached_tokens": "Tokens of prompts that came from the prefix cache",
    "completion_tokens": "Tokens of answers",
    "accepted_drafts": "Tokens of answers that were drafted",
}


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        shared: dict[str, Any] = {"namespace": "hf_specgen", "registry": registry}
        self.requests = Counter("requests", "Ended requests; 499 is a hang-up", ["status"], **shared)
        self.open = Gauge("open_requests", "Requests that are waiting or running", **shared)
        self.first_token = Histogram("first_token_seconds", "Time to the first token", buckets=SECONDS, **shared)
        self.duration = Histogram("request_seconds", "Time to the last token", buckets=SECONDS, **shared)
        self._tokens = {name: Counter(name, about, **shared) for name, about in _TOKENS.items()}

    def count(self, usage: Usage) -> None:
        for name, counter in self._tokens.items():
            counter.inc(getattr(usage, name))

"""Notes the log-probabilities of a sequence's tokens."""

from typing import NamedTuple

from torch import Tensor


class TokenLogprobs(NamedTuple):
    chosen: float
    top: list[tuple[int, float]]  # the likeliest tokens


class LogprobRecorder:
    """A logits processor that changes nothing. It is called once for each token, before that token is chosen."""

    def __init__(self, top: int = 0) -> None:
        self._top = top
        self._recorded: list[TokenLogprobs] = []
        self._last: Tensor | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._last is not None:
            self._record(self._last, int(input_ids[0, -1]))
        self._last = scores[0].log_softmax(dim=-1)
        return scores

    def of(self, tokens: list[int]) -> list[TokenLogprobs]:
        """`tokens` are all that the sequence has emitted."""
        if self._last is not None and len(tokens) > len(self._recorded):
            self._record(self._last, tokens[len(self._recorded)])
        return self._recorded

    def _record(self, logprobs: Tensor, token: int) -> None:
        values, tokens = logprobs.topk(min(self._top, len(logprobs)))
        self._recorded.append(
            TokenLogprobs(float(logprobs[token]), list(zip(tokens.tolist(), values.tolist(), strict=True)))
        )
        self._last = None

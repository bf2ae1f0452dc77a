"""OpenAI's penalties and bias, which Transformers has no processor for."""

from collections.abc import Mapping

import torch
from torch import Tensor


class Penalties:
    """Only the answer's own tokens are counted."""

    def __init__(self, prompt_length: int, presence: float, frequency: float, bias: Mapping[int, float]) -> None:
        self._prompt_length, self._presence, self._frequency = prompt_length, presence, frequency
        self._tokens, self._bias = torch.tensor(list(bias), dtype=torch.int64), torch.tensor(list(bias.values()))

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        answer = input_ids[:, self._prompt_length :]
        counts = torch.zeros_like(scores).scatter_add_(1, answer, torch.ones_like(answer, dtype=scores.dtype))
        scores = scores - self._frequency * counts - self._presence * counts.clamp(max=1)
        return scores.index_add_(1, self._tokens.to(scores.device), self._bias[None].to(scores))

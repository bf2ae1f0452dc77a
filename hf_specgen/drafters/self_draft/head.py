"""An output head that ranks all tokens with low-bit weights, and then computes the best few exactly."""

from typing import Any

import torch
from torch import Tensor

from ...core.top_k import largest
from ...kernels.low_bit import LowBitLinear
from .skeleton import weight_of

EXACT_TOKENS = 12


class RescoredHead:
    """The head causes about a quarter of a 4-bit copy's error, and this removes that for a few rows of its weights."""

    def __init__(self, low_bit: LowBitLinear, head: Any) -> None:
        self._low_bit, self._weight, self._bias = low_bit, weight_of(head), head.bias

    def __call__(self, states: Tensor) -> Tensor:
        logits = self._low_bit(states).reshape(-1, len(self._weight))
        _, tokens = largest(logits, EXACT_TOKENS)
        exact = torch.bmm(self._weight[tokens].float(), states.reshape(len(logits), -1, 1).to(logits.device).float())[
            ..., 0
        ]
        exact = exact if self._bias is None else exact + self._bias[tokens]
        return logits.scatter_(1, tokens, exact.to(logits)).reshape(*states.shape[:-1], -1)

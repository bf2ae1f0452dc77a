"""The output head of ECHO's inner loop. The whole head can take as long to read as the early layers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ...core.operators import Operators
from ...networks.shared_embeddings import linear_of
from ...utils.machine import send

FEWEST, SHARE = 4096, 12  # it scores at least so many of the first ids, or one in so many


class ShortlistHead:
    """Scores the first ids, which tokenizers give to common tokens, and any others that it is told of."""

    def __init__(self, head: nn.Linear, operators: Operators) -> None:
        self._head, self._count = head, max(FEWEST, head.out_features // SHARE)
        first = linear_of(head.weight[: self._count], None if head.bias is None else head.bias[: self._count])
        self._first, self._others = operators.forward_for(first) or first, torch.zeros(0, dtype=torch.long)

    @classmethod
    def of(cls, head: Any, operators: Operators) -> "ShortlistHead | None":
        """None if the head is small, or its weights cannot be sliced."""
        is_plain = type(head) is nn.Linear and type(head.weight) is nn.Parameter and not head.weight.is_meta
        return cls(head, operators) if is_plain and head.out_features > 2 * FEWEST else None

    def also_score(self, tokens: Iterable[int]) -> None:
        others = [token for token in set(tokens) if self._count <= token < self._head.out_features]
        self._others = send(others or [self._count], self._head.weight.device)

    def __call__(self, states: Tensor) -> Tensor:
        weight, bias = self._head.weight[self._others], self._head.bias
        if weight.is_cpu:  # most CPUs multiply 16-bit numbers slowly
            weight = weight.float()
        others = states.to(weight) @ weight.T + (0 if bias is None else bias[self._others])
        return torch.cat([self._first(states), others.to(states)], dim=-1)

    def tokens_at(self, places: Tensor) -> Tensor:
        """The token that each of these logits stands for."""
        others = self._others.to(places.device)[(places - self._count).clamp(min=0)]
        return places.where(places < self._count, others)

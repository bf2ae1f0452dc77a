"""A model's likeliest next tokens, as plain Python numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

TopK = tuple[tuple[int, ...], tuple[float, ...]]  # tokens, likeliest first, and their probabilities
NO_TOKENS: TopK = ((), ())
TOP = 8
BLOCK = 128
POOL = 24  # the tokens beyond these hold too little of a good model's probability to be worth summing


def argmax_and_top_k(logits: Tensor) -> tuple[list[int], list[TopK]]:
    """For each row of [rows, vocabulary], in one transfer from the device.

    The argmax is -1 where more than `POOL` tokens tie for it, or where a logit is not a number.
    """
    size = logits.shape[1]
    values, tokens = largest(logits, POOL)
    values, top = values.float(), min(TOP, size)
    best = tokens.where(values == values[:, :1], size).amin(dim=1, keepdim=True)
    best = best.where(values[:, :1] > values[:, -1:], -1)
    probs = values.softmax(dim=-1)[:, :top].nan_to_num()
    # Float32 holds token ids exactly up to 16 million.
    packed = torch.cat([best.float(), tokens[:, :top].float(), probs], dim=1).cpu().numpy()
    ids, shares = packed[:, : top + 1].astype(int).tolist(), packed[:, top + 1 :].tolist()
    return [row[0] for row in ids], [(tuple(row[1:]), tuple(own)) for row, own in zip(ids, shares, strict=True)]


class LazyTopK(Sequence[TopK]):
    """Rows of two arrays, which become Python numbers only when they are read."""

    def __init__(self, tokens: NDArray[np.int64], probabilities: NDArray[np.float32]) -> None:
        self._tokens, self._probabilities = tokens, probabilities

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitem__(self, row: Any) -> Any:
        return tuple(self._tokens[row].tolist()), tuple(self._probabilities[row].tolist())


def top_k_of(logits: Tensor, count: int) -> list[TopK]:
    """For each row of [rows, vocabulary]. Probabilities are relative to the `POOL` likeliest tokens."""
    values, tokens = largest(logits.float(), max(POOL, count))
    return as_top_k(tokens[:, :count], values.softmax(dim=-1)[:, :count])


def exact_top_k_of(logits: Tensor, count: int, tokens: Tensor | None) -> list[TopK]:
    """With probabilities over the whole row. `tokens` are those that the logits stand for, if not all."""
    values, places = largest(logits.float().softmax(dim=-1), count)
    return as_top_k(places if tokens is None else tokens[places.to(tokens.device)], values)


def largest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    rows, size = scores.shape
    count = min(count, size)
    if size < 4 * count * BLOCK or not scores.is_cpu:
        values, places = scores.topk(count)
        return values, places
    # `topk` is not vectorised on a CPU but `amax` is, and the best tokens lie in the best blocks.
    if size % BLOCK:
        scores = torch.nn.functional.pad(scores, (0, -size % BLOCK), value=-torch.inf)
    blocks = scores.reshape(rows, -1, BLOCK)
    best = blocks.amax(dim=-1).topk(count).indices
    values, places = blocks[torch.arange(rows)[:, None], best].flatten(1).topk(count)
    return values, (best.gather(1, places // BLOCK) * BLOCK + places % BLOCK).clamp_(max=size - 1)


def as_top_k(tokens: Tensor, probabilities: Tensor) -> list[TopK]:
    return list(zip(map(tuple, tokens.tolist()), map(tuple, probabilities.nan_to_num().tolist()), strict=True))

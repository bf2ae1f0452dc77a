"""A model's likeliest next tokens, as plain Python numbers."""

from typing import NamedTuple

import torch
from torch import Tensor

TopK = tuple[tuple[int, ...], tuple[float, ...]]  # tokens, likeliest first, and their probabilities
TOP = 8
BLOCK = 128
POOL = 24  # the tokens beyond these hold too little of a good model's probability to be worth summing


class Glance(NamedTuple):
    """All that most rounds need of one row's logits, for each node."""

    best: list[int]  # what `argmax` gives; -1 where too many tie, or one is not a number
    predictions: list[TopK]

    @classmethod
    def of_rows(cls, logits: Tensor) -> list["Glance"]:
        """From [rows, nodes, vocabulary], in one transfer. Float32 holds tokens exactly up to 16 million."""
        rows, nodes, size = logits.shape
        values, tokens = _largest(logits.flatten(0, 1), POOL)
        values, top = values.float(), min(TOP, size)
        best = tokens.where(values == values[:, :1], size).amin(dim=1, keepdim=True)
        best = best.where(values[:, :1] > values[:, -1:], -1)
        chances = values.softmax(dim=-1)[:, :top].nan_to_num()
        packed = torch.cat([best.float(), tokens[:, :top].float(), chances], dim=1).cpu().numpy()
        whole = packed[:, : top + 1].astype(int).tolist()
        found = [(tuple(one[1:]), tuple(two)) for one, two in zip(whole, packed[:, top + 1 :].tolist(), strict=True)]
        firsts = range(0, rows * nodes, nodes)
        return [cls([one[0] for one in whole[at : at + nodes]], found[at : at + nodes]) for at in firsts]


def top_k_of(logits: Tensor, count: int) -> list[TopK]:
    """For each row of [rows, vocabulary]. Probabilities are relative to the `POOL` likeliest tokens."""
    values, tokens = _largest(logits.float(), max(POOL, count))
    return _as_predictions(tokens[:, :count], values.softmax(dim=-1)[:, :count])


def exact_top_k_of(logits: Tensor, count: int, tokens: Tensor | None) -> list[TopK]:
    """With probabilities over the whole row. `tokens` are those that the logits stand for, if not all."""
    values, places = _largest(logits.float().softmax(dim=-1), count)
    return _as_predictions(places if tokens is None else tokens[places.to(tokens.device)], values)


def _largest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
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


def _as_predictions(tokens: Tensor, probabilities: Tensor) -> list[TopK]:
    return list(zip(map(tuple, tokens.tolist()), map(tuple, probabilities.nan_to_num().tolist()), strict=True))

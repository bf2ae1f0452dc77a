"""Temperature, top-k, top-p and min-p for all nodes of a pass at once, with their settings in device memory.

It keeps the tokens that Transformers' warpers keep. PyTorch samples by dividing the probabilities by exponential
noise and taking the largest, so with the same noise it also picks the same token.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CANDIDATES = 256  # after a top-k of up to half as many, only these are sorted. The other half is room for ties


class Warp(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


def sorted_tokens(warps: Sequence[Warp], vocabulary_size: int) -> int:
    """How many of the likeliest tokens have to be sorted for these settings."""
    if all(0 < warp.top_k <= CANDIDATES // 2 for warp in warps):
        return min(CANDIDATES, vocabulary_size)
    return vocabulary_size if any(warp.top_k or warp.top_p < 1 for warp in warps) else 0


def warp_table(warps: Sequence[Warp], count: int) -> NDArray[np.float32]:
    """The `settings` of `warped`, for so many sorted tokens."""
    rows = [(one.temperature, max(count - (one.top_k or count), 0), 1 - one.top_p, one.min_p) for one in warps]
    return np.array(rows, dtype=np.float32)


def warped(logits: Tensor, settings: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Unnormalised probabilities, and the tokens that they belong to.

    A row is all NaN if a logit is, or if the tokens that tie with the last of the top-k run past the sorted ones.
    """
    temperature, kth, tail, min_p = settings.split(1, dim=-1)
    if not count:
        probs, tokens = (logits / temperature).softmax(dim=-1), torch.arange(logits.shape[-1], device=logits.device)
        return probs.masked_fill(probs < min_p * probs.amax(dim=-1, keepdim=True), 0), tokens.expand_as(probs)
    ascending, tokens = _ascending(logits, count)
    scores = ascending / temperature
    dropped = scores < scores.gather(-1, kth.long())
    probs = scores.masked_fill(dropped, -torch.inf).softmax(dim=-1)
    unlikely = (probs.cumsum(dim=-1) <= tail) | (probs < min_p * probs[..., -1:])
    unlikely[..., -1].zero_()
    probs = probs.masked_fill(unlikely, 0)
    return probs.masked_fill(~dropped[..., :1], torch.nan) if count < logits.shape[-1] else probs, tokens


def _ascending(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Equal logits stay in the order of their tokens, since top-p may cut between them."""
    if count == logits.shape[-1]:
        return logits.sort(dim=-1, stable=True)
    tokens = logits.topk(count, sorted=False).indices.sort().values
    values, order = logits.gather(-1, tokens).sort(dim=-1, stable=True)
    return values, tokens.gather(-1, order)


def sample(probs: Tensor, tokens: Tensor, noise: Tensor) -> Tensor:
    """A token for each row, or -1 where `probs` are NaN."""
    best, place = (probs / noise).max(dim=-1, keepdim=True)
    return tokens.gather(-1, place).masked_fill(best.isnan(), -1)[..., 0]

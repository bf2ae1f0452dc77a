"""The losses of an ensemble head. `scores` are the logits of its mixture weights, one for each token of `seen`."""

import torch
from torch import Tensor

from ..verifiers.diversed.mixture import mix
from .rollouts import divergence_at
from .shards import Shard

LARGEST_RATIO = 4.0
SCORES = (-6.0, 24.0)  # the range of the mean score; bounded because a weight of 0 can give an infinite divergence


def overlap(weights: Tensor, seen: Shard) -> Tensor:
    """The mean probability that a single draft is accepted."""
    return (1 - weights * seen["distance"]).mean()


def reward_loss(scores: Tensor, seen: Shard, acceptance: float) -> Tensor:
    """The REINFORCE loss minus `acceptance` × the overlap.

    Tokens that were generated under an earlier version of the head are weighted by their importance ratio.
    """
    weights = scores.sigmoid()
    now, then = (mix(seen["target"], seen["draft"], one) for one in (weights, seen["weight"]))
    ratio = (now.detach() / then).clamp(max=LARGEST_RATIO)
    gain = (seen["advantage"] * ratio * now.clamp(min=1e-20).log()).sum() / len(seen["lengths"])
    return -gain - acceptance * overlap(weights, seen)


def mean_divergence(scores: Tensor, seen: Shard) -> Tensor:
    """The mean KL divergence over all new tokens, as in `.speculation`. Tokens without drafts add 0 to the sum."""
    return divergence_at(scores.sigmoid(), seen["divergences"]).sum() / seen["lengths"].sum()


def shift_within(limit: float, scores: Tensor, seen: Shard) -> float:
    """The smallest constant to add to all scores so that the divergence is within `limit`, found by bisection."""
    low, high = (end - scores.mean().item() for end in SCORES)
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (middle, high) if mean_divergence(scores + middle, seen) > limit else (low, middle)
    return high


def bounded_loss(scores: Tensor, seen: Shard) -> Tensor:
    """The Lagrangian of maximising the overlap under a limit on the divergence, for scores that are at the limit.

    The multiplier is chosen so that adding a constant to all scores has a gradient of zero.
    """
    shift = scores.new_zeros((), requires_grad=True)
    gained, spent = overlap((scores + shift).sigmoid(), seen), mean_divergence(scores + shift, seen)
    gain, cost = (torch.autograd.grad(one, shift, retain_graph=True)[0] for one in (gained, spent))
    return (gain / cost.clamp(max=-1e-9)) * spent - gained

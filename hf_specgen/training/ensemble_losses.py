"""What an ensemble head minimises. `scores` are the logits of its weights, one for each token of `seen`."""

import torch
from torch import Tensor

from ..verifiers.diversed.mixture import mix
from .rollouts import divergence_at
from .shards import Shard

LARGEST_RATIO = 4.0
SCORES = (-6.0, 24.0)  # the range of their mean: at a weight of 0 the divergence would be infinite


def overlap(weights: Tensor, seen: Shard) -> Tensor:
    """The mean chance that one draft is accepted."""
    return (1 - weights * seen["distance"]).mean()


def reward_loss(scores: Tensor, seen: Shard, acceptance: float) -> Tensor:
    """REINFORCE, less `acceptance` × the overlap. Answers of earlier heads count by their importance ratio."""
    weights = scores.sigmoid()
    now, then = (mix(seen["target"], seen["draft"], one) for one in (weights, seen["weight"]))
    ratio = (now.detach() / then).clamp(max=LARGEST_RATIO)
    gain = (seen["advantage"] * ratio * now.clamp(min=1e-20).log()).sum() / len(seen["lengths"])
    return -gain - acceptance * overlap(weights, seen)


def mean_divergence(scores: Tensor, seen: Shard) -> Tensor:
    """Over all new tokens, as `.speculation` reports it: those without drafts follow the target."""
    return divergence_at(scores.sigmoid(), seen["divergences"]).sum() / seen["lengths"].sum()


def shift_within(limit: float, scores: Tensor, seen: Shard) -> float:
    """The least that can be added to all scores while the divergence stays within the limit."""
    low, high = (end - scores.mean().item() for end in SCORES)
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (middle, high) if mean_divergence(scores + middle, seen) > limit else (low, middle)
    return high


def bounded_loss(scores: Tensor, seen: Shard) -> Tensor:
    """A Lagrangian for scores that just meet the limit, at the price where shifting them all gains nothing."""
    shift = scores.new_zeros((), requires_grad=True)
    gained, spent = overlap((scores + shift).sigmoid(), seen), mean_divergence(scores + shift, seen)
    gain, cost = (torch.autograd.grad(one, shift, retain_graph=True)[0] for one in (gained, spent))
    return (gain / cost.clamp(max=-1e-9)) * spent - gained

"""Holds one sequence's divergence from the target under a limit, and spends it where it gains most acceptance."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ...core.top_k import largest
from .mixture import divergence, mix

SHARES = torch.tensor([0.0, 0.01, 0.02, 0.04, 0.07, 0.11, 0.16, 0.22, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99])
LISTED = 32  # the target's likeliest tokens; to choose a weight, the others count as one
MOST_SAVED = 32  # tokens' worth of divergence, so that a quiet stretch does not license a very different one
SPENDING = 0.3  # sets the price; a higher one spends what is saved sooner


class DivergenceLimit:
    def __init__(self, per_token: float) -> None:
        self._per_token, self._saved = per_token, 0.0

    def count_token(self) -> None:
        self._saved = min(self._saved + self._per_token, MOST_SAVED * self._per_token)

    def spend(self, least: float, target_probs: Tensor, draft_probs: Tensor) -> float:
        """The weight for this token, which is never below `least`.

        It maximises the acceptance that it adds, less a price for its divergence. The price rises as savings fall.
        """
        if self._saved <= 0:
            return 1.0
        listed, tokens = (one[0] for one in largest(target_probs[None], LISTED))
        target, draft = (_with_rest(one) for one in (listed, draft_probs[tokens]))
        shares = SHARES.clamp(max=1 - least)
        costs = divergence(target, mix(target, draft, 1 - shares[:, None]))
        gains = shares * (target - draft).abs().sum() / 2
        share = float(shares[(gains - math.sqrt(SPENDING / self._saved) * costs).argmax()])
        cost = divergence(target_probs, mix(target_probs, draft_probs, 1 - share)).item()
        if not cost <= self._saved:  # the divergence is convex in the share, so it falls at least in proportion
            share, cost = share * self._saved / cost if math.isfinite(cost) else 0.0, self._saved
        self._saved -= cost
        return 1 - share


def _with_rest(probabilities: Tensor) -> Tensor:
    probabilities = probabilities.float().cpu()
    return torch.cat([probabilities, (1 - probabilities.sum(dim=0, keepdim=True)).clamp(min=0)])


def checked_limit(limit: Any) -> float | None:
    if limit is not None and (
        isinstance(limit, bool) or not isinstance(limit, Real) or not 0 <= float(limit) < math.inf
    ):
        raise ValueError(f"`max_divergence` is in nats per token: give a number from 0, such as 0.02, not {limit!r}.")
    return None if limit is None else float(limit)

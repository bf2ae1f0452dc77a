"""The highest acceptance rate that any lossless verifier can reach at one position (Hu et al., arXiv 2502.18779)."""

from typing import Any

import torch
from torch import Tensor

SCHEMES = ("without-replacement", "independent", "greedy")
STEP = 0.25  # the step of the integral in `_all_inside`, in log time
MAX_PROBABILITY_RATIO = 1e7


def optimal_acceptance(target_probs: Any, draft_probs: Any, drafts: int, scheme: str = "without-replacement") -> float:
    """The highest probability with which a lossless verifier can accept one of `drafts` draws from `draft_probs`.

    Args:
        target_probs, draft_probs: One probability for each token.
        drafts: How many tokens are drafted.
        scheme: How the drafts are sampled: `"without-replacement"`, `"independent"`, or `"greedy"`, which takes the
            `drafts - 1` most likely tokens and samples one more.
    """
    if scheme not in SCHEMES:
        raise ValueError(f"`scheme` must be one of {', '.join(SCHEMES)}, not {scheme!r}.")
    if type(drafts) is not int or drafts < 1:
        raise ValueError(f"`drafts` must be a whole number of at least 1, not {drafts!r}.")
    target, draft = _checked("target_probs", target_probs), _checked("draft_probs", draft_probs)
    if target.shape != draft.shape:
        raise ValueError(f"The distributions have {len(target)} and {len(draft)} tokens: give them one vocabulary.")
    target, draft = target[draft > 0], draft[draft > 0]
    if scheme != "independent" and drafts >= len(draft):
        return target.sum().item()
    if scheme == "greedy":
        top = draft.topk(drafts - 1).indices
        rest = draft.index_fill(0, top, 0)
        return (target[top].sum() + torch.minimum(target, rest / rest.sum()).sum()).item()
    if scheme == "without-replacement":
        # A token that is far more likely than the rest is almost certain to be drawn, so capping its probability does
        # not affect the result. The cap keeps the range of the integral short.
        draft = draft.clamp(
            max=MAX_PROBABILITY_RATIO * draft.topk(len(draft) - drafts + 1, largest=False).values.sum().item()
        )
        draft = draft / draft.sum()
    # By the dual of the optimal transport problem, the bound is 1 + the minimum over token sets H of target(H) - P(all
    # drafts lie in H). The best H is a prefix of the tokens sorted by target / draft.
    order = (target / draft).argsort()
    target, draft = target[order], draft[order]
    inside = draft.cumsum(dim=0) ** drafts if scheme == "independent" else _all_inside(draft, drafts)
    return max(1 + min((target.cumsum(dim=0) - inside).min().item(), 0.0), 0.0)


def _all_inside(draft: Tensor, drafts: int) -> Tensor:
    """For each prefix of the tokens, the probability that all draws without replacement lie in it.

    Sampling without replacement is equivalent to giving each token an exponentially distributed arrival time, with its
    probability as the rate, and taking the first arrivals. A draw falls outside the prefix if fewer than `drafts`
    tokens inside it have arrived when the first token outside arrives. This integrates over the time of that arrival.
    """
    outside = torch.cat([draft.flip(0).cumsum(dim=0).flip(0)[1:], draft.new_zeros(1)])
    escapes = torch.zeros_like(draft)
    for log_times in torch.arange(-24, 30, STEP, dtype=draft.dtype).split(16):
        times = log_times.exp()[:, None]
        log_odds = times * draft + torch.log(-torch.expm1(-times * draft))
        # The logarithms of the elementary symmetric polynomials of each prefix's odds, computed degree by degree.
        logs, before = [torch.zeros_like(log_odds)], torch.zeros_like(log_odds)
        for _ in range(drafts - 1):
            logs.append((before + log_odds).logcumsumexp(dim=1))
            before = torch.nn.functional.pad(logs[-1][:, :-1], (1, 0), value=-torch.inf)
        escapes += STEP * outside * (torch.stack(logs) - times + log_times[:, None]).exp().sum(dim=(0, 1))
    return (1 - escapes).clamp(0, 1).index_fill(0, torch.arange(drafts - 1), 0)


def _checked(name: str, given: Any) -> Tensor:
    probs = torch.as_tensor(given, dtype=torch.float64, device="cpu").detach()
    if probs.ndim != 1 or not (probs >= 0).all() or abs(probs.sum().item() - 1) > 0.02:
        raise ValueError(f"`{name}` must be one row of probabilities that sum to 1: apply a softmax to logits.")
    return probs / probs.sum()

"""The best that any lossless verifier could do at one position (Hu et al., arXiv 2502.18779)."""

from typing import Any

import torch
from torch import Tensor

SCHEMES = ("without-replacement", "independent", "greedy")
STEP = 0.25  # of the integral, in the logarithm of time
CERTAIN = 1e7


def optimal_acceptance(target_probs: Any, draft_probs: Any, drafts: int, scheme: str = "without-replacement") -> float:
    """The highest chance that a token which follows `target_probs` is one of `drafts` draws from `draft_probs`.

    Args:
        target_probs, draft_probs: One probability for each token.
        drafts: How many tokens are drafted.
        scheme: How: `"without-replacement"`, `"independent"`, or `"greedy"` for the likeliest and one drawn.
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
        # Far likelier tokens than the rest are drawn anyway, and capping them keeps the integral's range short.
        draft = draft.clamp(max=CERTAIN * draft.topk(len(draft) - drafts + 1, largest=False).values.sum().item())
        draft = draft / draft.sum()
    # The transport problem's dual is the least of p(H) - P(all drafts lie in H), and the best H is a prefix here.
    order = (target / draft).argsort()
    target, draft = target[order], draft[order]
    inside = draft.cumsum(dim=0) ** drafts if scheme == "independent" else _all_inside(draft, drafts)
    return max(1 + min((target.cumsum(dim=0) - inside).min().item(), 0.0), 0.0)


def _all_inside(draft: Tensor, drafts: int) -> Tensor:
    """For each prefix of the tokens, the chance that all draws without replacement lie in it.

    Give each token an alarm that rings at its own rate: the draws are the first to ring. So integrate,
    over the time when the first outside rings, the chance that too few inside have rung by then.
    """
    outside = torch.cat([draft.flip(0).cumsum(dim=0).flip(0)[1:], draft.new_zeros(1)])
    escapes = torch.zeros_like(draft)
    for log_times in torch.arange(-24, 30, STEP, dtype=draft.dtype).split(16):
        times = log_times.exp()[:, None]
        log_odds = times * draft + torch.log(-torch.expm1(-times * draft))
        # Of the elementary symmetric polynomials in each prefix's odds, one degree after another.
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

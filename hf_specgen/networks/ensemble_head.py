"""DIVERSED's head, which computes the target's mixture weight for a token from both models' last hidden states."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

RISK_FEATURES = 3


@dataclass(frozen=True)
class EnsembleHeadConfig:
    draft_width: int  # 0 if only the sum of both widths is known, which `target_width` then holds
    target_width: int
    reads_signs: bool = False  # whether it also reads the risk features of `head_features`; the paper's head does not

    def fits(self, draft_width: int | None, target_width: int | None) -> bool:
        if not self.draft_width and draft_width and target_width:
            return draft_width + target_width == self.target_width
        return (draft_width, target_width) == (self.draft_width, self.target_width)

    def __str__(self) -> str:
        if not self.draft_width:
            return f"a drafter and a model whose widths add up to {self.target_width}"
        return f"a drafter of width {self.draft_width} and a model of width {self.target_width}"


class EnsembleHead(nn.Module):
    def __init__(self, config: EnsembleHeadConfig) -> None:
        super().__init__()
        self.config = config
        width = config.draft_width + config.target_width + RISK_FEATURES * config.reads_signs
        self.summary = nn.Linear(width, 2)  # the draft's row, then the target's

    def forward(self, features: Tensor) -> Tensor:
        features = features[..., : self.summary.in_features].to(self.summary.weight)
        return self.summary(features).softmax(dim=-1)[..., 1]


def head_features(draft_state: Tensor, target_state: Tensor, draft_probs: Tensor, target_probs: Tensor) -> Tensor:
    """The head's input: both hidden states, followed by three risk features that are not linear in those states.

    The risk features are the target's top probability, its entropy, and how much less likely than the drafter it finds
    the drafts that a lower weight would accept. None of them depends on the token that is being verified.
    """
    excess = (draft_probs - target_probs).clamp(min=0)
    surprise = (excess * ((draft_probs + 1e-12) / (target_probs + 1e-6)).log()).sum() / (excess.sum() + 1e-6)
    risks = torch.stack([target_probs.max(), torch.special.entr(target_probs).sum(), surprise])
    return torch.cat([draft_state.to(risks), target_state.to(risks), risks])

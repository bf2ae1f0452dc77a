"""DIVERSED's head: the target's weight in the mixture, from the states that predict a token."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

SIGNS = 3


@dataclass(frozen=True)
class EnsembleHeadConfig:
    draft_width: int  # 0 if only the sum of both is known
    target_width: int
    reads_signs: bool = False  # the paper's head does not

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
        width = config.draft_width + config.target_width + SIGNS * config.reads_signs
        self.summary = nn.Linear(width, 2)  # the draft's row, then the target's

    def forward(self, features: Tensor) -> Tensor:
        features = features[..., : self.summary.in_features].to(self.summary.weight)
        return self.summary(features).softmax(dim=-1)[..., 1]


def head_features(draft_state: Tensor, target_state: Tensor, draft_probs: Tensor, target_probs: Tensor) -> Tensor:
    """Both states, then signs of risk that no linear map of them gives. None depends on the token being judged.

    The signs are the target's top probability, its entropy, and how much less likely it finds the drafts that
    a lower weight would let through.
    """
    excess = (draft_probs - target_probs).clamp(min=0)
    surprise = (excess * ((draft_probs + 1e-12) / (target_probs + 1e-6)).log()).sum() / (excess.sum() + 1e-6)
    signs = torch.stack([target_probs.max(), torch.special.entr(target_probs).sum(), surprise])
    return torch.cat([draft_state.to(signs), target_state.to(signs), signs])

"""DIVERSED's head: the target's weight in the mixture, from the states that predict a token."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class EnsembleHeadConfig:
    draft_width: int  # 0 if only the sum of both is known
    target_width: int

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
        self.summary = nn.Linear(config.draft_width + config.target_width, 2)  # the draft's row, then the target's

    def forward(self, draft_states: Tensor, target_states: Tensor) -> Tensor:
        features = torch.cat([one.to(self.summary.weight) for one in (draft_states, target_states)], dim=-1)
        return self.summary(features).softmax(dim=-1)[..., 1]

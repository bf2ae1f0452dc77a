"""DIVERSED's head: the target's weight in the mixture, from the states that predict a token."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class EnsembleHeadConfig:
    draft_width: int
    target_width: int


class EnsembleHead(nn.Module):
    def __init__(self, config: EnsembleHeadConfig) -> None:
        super().__init__()
        self.config = config
        self.summary = nn.Linear(config.draft_width + config.target_width, 2)  # the draft's row, then the target's

    def forward(self, draft_states: Tensor, target_states: Tensor) -> Tensor:
        features = torch.cat([one.to(self.summary.weight) for one in (draft_states, target_states)], dim=-1)
        return self.summary(features).softmax(dim=-1)[..., 1]

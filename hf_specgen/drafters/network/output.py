"""A drafting network's predictions, over a vocabulary that may be smaller than the target's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...core.top_k import TopK, exact_top_k_of
from ..base import DraftOutput


@dataclass
class NetworkOutput(DraftOutput):
    logits: Tensor  # [paths, draft vocabulary]
    hidden_states: Tensor
    tokens: Tensor | None  # the target's token for each logit, if the draft vocabulary is smaller
    target_size: int

    def top_k(self, count: int) -> list[TopK]:
        return exact_top_k_of(self.logits, count, self.tokens)

    def target_logits(self) -> Tensor:
        if self.tokens is None:
            return self.logits
        logits = self.logits.new_full((len(self.logits), self.target_size), -torch.inf)
        return logits.index_copy_(1, self.tokens.to(logits.device), self.logits)

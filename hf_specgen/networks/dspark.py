"""What DSpark adds to DFlash: a low-rank bias from the previous draft, and an estimate of a draft's acceptance."""

from typing import Any

import torch
from torch import Tensor, nn

from .vocabulary import look_up

MARKOV_KINDS = ("vanilla", "gated", "rnn")


def add_heads(network: Any) -> None:
    """Gives a block network those of the two heads that its configuration names."""
    config, vocabulary = network.config, network.vocabulary
    if config.markov_rank:
        sizes = vocabulary.size, vocabulary.draft_size or vocabulary.size, network.width
        network.markov_head = MarkovHead(*sizes, config.markov_rank, config.markov_kind)
    if config.confidence_inputs:
        network.confidence_head = ConfidenceHead(config.confidence_inputs)


class MarkovHead(nn.Module):
    def __init__(self, vocabulary_size: int, logit_count: int, width: int, rank: int, kind: str) -> None:
        super().__init__()
        self.markov_w1, self.markov_w2 = nn.Embedding(vocabulary_size, rank), nn.Linear(rank, logit_count, bias=False)
        self._kind = kind
        if kind == "gated":
            self.gate_proj = nn.Linear(width + rank, rank)
        elif kind == "rnn":
            self.joint_proj = nn.Linear(2 * rank + width, 3 * rank)

    def embed(self, previous: Tensor) -> Tensor:
        return look_up(self.markov_w1.weight, previous)

    def forward(self, embedded: Tensor, states: Tensor, before: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The bias, and what the kind "rnn" hands on to the next draft. `states` are those of the slots."""
        if self._kind == "gated":
            embedded = embedded * self.gate_proj(torch.cat([states, embedded], dim=-1)).sigmoid()
        if self._kind != "rnn":
            return self.markov_w2(embedded), None
        before = torch.zeros_like(embedded) if before is None else before
        kept, new, output = self.joint_proj(torch.cat([before, embedded, states], dim=-1)).chunk(3, dim=-1)
        return self.markov_w2(output.tanh()), torch.lerp(new.tanh(), before, kept.sigmoid())


class ConfidenceHead(nn.Module):
    def __init__(self, input_size: int) -> None:
        super().__init__()
        self.proj = nn.Linear(input_size, 1)

    def forward(self, states: Tensor, embedded: Tensor | None) -> Tensor:
        """[nodes, 1]: the share of the drafter's distribution on which the target agrees."""
        if embedded is not None and self.proj.in_features > states.shape[-1]:
            states = torch.cat([states, embedded], dim=-1)
        return self.proj(states).float().sigmoid()

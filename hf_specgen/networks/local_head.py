"""DeLS-Spec's local heads (arXiv 2607.07409): tiny language models that read only the draft."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .shared_embeddings import SharedEmbeddings
from .vocabulary import look_up


@dataclass(frozen=True)
class LocalHeadConfig:
    vocabulary_size: int
    width: int  # the target's hidden size
    rank: int
    input_size: int
    state_size: int | None  # of the GRU; None for a Markov head, which reads only the last token
    # "target": the target's embedding; "projected": that, projected to `input_size`; "own": its own table.
    inputs: str = "target"
    own_output: bool = False  # whether it has its own output layer, instead of a projection into the target's head
    silu: bool = False
    known_tokens: int | None = None  # if it knows only so many, and the rest of the vocabulary is padding


class LocalHead(nn.Module):
    def __init__(self, config: LocalHeadConfig) -> None:
        super().__init__()
        self.config = config
        if config.inputs == "own":
            self.embed_tokens = nn.Embedding(config.vocabulary_size, config.input_size)
        elif config.inputs == "projected":
            self.embed_down_proj = nn.Linear(config.width, config.input_size, bias=False)
        if config.state_size is not None:
            self.prefix_gru = nn.GRU(config.input_size, config.state_size, bias=False, batch_first=True)
            self.rank_proj = nn.Linear(config.state_size, config.rank, bias=False)
        if config.own_output:
            self.low_rank_lm_head = nn.Linear(config.rank, config.vocabulary_size, bias=False)
        else:
            self.rank_to_hidden = nn.Linear(config.rank, config.width, bias=False)

    def embed(self, tokens: Tensor, shared: SharedEmbeddings) -> Tensor:
        if self.config.inputs == "own":
            return look_up(self.embed_tokens.weight, tokens)
        rows = look_up(shared.embedding, tokens).to(next(self.parameters()))
        return self.embed_down_proj(rows) if self.config.inputs == "projected" else rows

    def forward(self, inputs: Tensor, before: Tensor | None = None) -> Tensor:
        """The state after each embedded token of [rows, tokens, input size], starting from `before` or zero."""
        if self.config.state_size is None:
            return inputs
        return self.prefix_gru(inputs, None if before is None else before[None])[0]

    def step(self, inputs: Tensor, before: Tensor | None) -> Tensor:
        """`forward` for one token of each row, [rows, input size], in plain operators that a CUDA graph can hold."""
        if self.config.state_size is None:
            return inputs
        if before is not None:
            return torch.gru_cell(inputs, before, *self.prefix_gru.parameters())
        # From a state of zeros, only the update gate and the candidate matter, so most weights need not be read.
        weight: Any = self.prefix_gru.weight_ih_l0
        update, candidate = nn.functional.linear(inputs, weight[self.config.state_size :]).chunk(2, dim=-1)
        return (-update).sigmoid() * candidate.tanh()

    def features(self, states: Tensor) -> Tensor:
        """The low-rank features, [..., rank]. The logits are `features @ output_rows.T`."""
        if self.config.state_size is not None:
            states = self.rank_proj(states)
        return nn.functional.silu(states) if self.config.silu else states

    def output_rows(self, shared: SharedEmbeddings, tokens: Tensor | None = None) -> Tensor:
        """The output matrix, [tokens or vocabulary, rank]."""
        weight = self.low_rank_lm_head.weight if self.config.own_output else shared.head.weight
        rows = weight if tokens is None else weight[tokens.to(weight.device)]
        if self.config.own_output:
            return rows
        up = self.rank_to_hidden.weight
        # In chunks, because casting the whole head at once would copy it.
        return torch.cat([part.to(up) @ up for part in rows.split(16384)])


def log_prior(counts: Tensor) -> Tensor:
    """The logarithm of the unigram prior, with add-one smoothing."""
    smoothed = counts.double() + 1
    return (smoothed / smoothed.sum()).log().float()

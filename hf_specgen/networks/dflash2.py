"""What DFlash 2 adds to DFlash: convolutions along the block, and a selector that knows the previous draft."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .layers import Layer, LayerConfig
from .vocabulary import look_up


class BlockConvolution(nn.Module):
    """Causal convolutions over the slots, before and after a sublayer. Each slot adds to the kernels from its input."""

    def __init__(self, width: int, size: int, group: int) -> None:
        super().__init__()
        self.base_kernel = nn.Parameter(torch.zeros(2, size, width))
        self.kernel_projection = nn.Linear(width, 2 * size * (width // group), bias=False)

    def around(self, states: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        """`states` are [blocks, slots, width]."""
        added = self.kernel_projection(states).unflatten(-1, (2, self.base_kernel.shape[1], -1, 1))
        kernels = (self.base_kernel.unflatten(-1, (added.shape[-2], -1)) + added).flatten(-2)
        return _convolved(sublayer(_convolved(states, kernels[:, :, 0])), kernels[:, :, 1])


def _convolved(states: Tensor, kernels: Tensor) -> Tensor:
    """`kernels` are [blocks, slots, size, width]. Their n-th row weighs the slot that lies n before."""
    result, slots = states * kernels[:, :, 0], states.shape[1]
    for back in range(1, min(kernels.shape[2], slots)):
        result = result + nn.functional.pad(states, (0, 0, back, 0))[:, :slots] * kernels[:, :, back]
    return result


class ConvolvingLayer(Layer):
    def __init__(self, config: LayerConfig, size: int, group: int) -> None:
        super().__init__(config, config.hidden_size)
        self.attention_conv, self.mlp_conv = (BlockConvolution(config.hidden_size, size, group) for _ in range(2))

    def forward(self, states: Tensor, attention: Callable[[Tensor], Tensor]) -> Tensor:
        normed = self.input_layernorm(states)
        states = states + self.attention_conv.around(normed, lambda own: self.self_attn.o_proj(attention(own)))
        return states + self.mlp_conv.around(self.post_attention_layernorm(states), self.mlp)


class CandidateSelector(nn.Module):
    """Rescores a slot's likeliest tokens by a product of the slot's, the token's and the previous token's vectors."""

    def __init__(self, vocabulary_size: int, width: int, rank: int, top_k: int) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(torch.zeros(vocabulary_size, rank))
        self.successor_codebook = nn.Parameter(torch.zeros(vocabulary_size, rank))
        self.hidden_projection, self._top_k = nn.Linear(width, rank, bias=False), top_k

    def forward(self, logits: Tensor, states: Tensor, previous: Tensor, tokens: Tensor | None) -> Tensor:
        """All other tokens are banned. `tokens` are those that the logits stand for, if not all."""
        scores, places = logits.topk(min(self._top_k, logits.shape[-1]))
        context = look_up(self.predecessor_codebook, previous) * self.hidden_projection(states)
        successors = self.successor_codebook[places if tokens is None else tokens[places]]
        scores = scores + (successors * context[..., None, :]).sum(dim=-1)
        return torch.full_like(logits, -torch.inf).scatter_(-1, places, scores)

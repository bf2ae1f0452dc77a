"""What the kernels compute, written plainly in float64. Every fast path is tested against this."""

import torch
from torch import Tensor


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = inputs.double() @ weight.double().T
    return product if bias is None else product + bias.double()


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return inputs.double() / (inputs.double().square().mean(-1, keepdim=True) + epsilon).sqrt() * weight.double()


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, softcap: float | None = None
) -> Tensor:
    """Takes [batch, heads, tokens, size] and gives [batch, tokens, heads, size]."""
    group = query.shape[1] // key.shape[1]
    key, value = (states.double().repeat_interleave(group, dim=1) for states in (key, value))
    scores = query.double() @ key.mT * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~mask, -torch.inf)
    return (scores.softmax(-1).nan_to_num() @ value).transpose(1, 2)

"""What the kernels compute, written plainly in float64. Every fast path is tested against this."""

import torch
from torch import Tensor


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = inputs.double() @ weight.double().T
    return product if bias is None else product + bias.double()


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return inputs.double() / (inputs.double().square().mean(-1, keepdim=True) + epsilon).sqrt() * weight.double()


def gated(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    functional = torch.nn.functional
    return (
        functional.gelu(gate.double(), approximate="tanh") if gelu else functional.silu(gate.double())
    ) * up.double()


def rotated(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Takes [1, heads, tokens, size] and [1, tokens, at most size]. Channels beyond those of `cos` pass unchanged."""
    half = cos.shape[2] // 2
    first, second, rest = states.double().split([half, half, states.shape[3] - 2 * half], dim=-1)
    turned = torch.cat([first, second], dim=-1) * cos.double() + torch.cat([-second, first], dim=-1) * sin.double()
    return torch.cat([turned, rest], dim=-1)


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

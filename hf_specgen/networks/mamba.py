"""A Mamba-2 mixer for short blocks, each of which starts from a given state."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class MambaConfig:
    heads: int
    head_size: int
    state_size: int
    groups: int
    conv_size: int

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.heads, self.head_size, self.state_size


class Mamba(nn.Module):
    def __init__(self, config: MambaConfig, width: int) -> None:
        super().__init__()
        inner, shared = config.heads * config.head_size, config.groups * config.state_size
        self._config, self._sizes, convolved = config, [inner, shared, shared], inner + 2 * shared
        self.in_proj = nn.Linear(width, inner + convolved + config.heads, bias=False)
        self.conv1d = nn.Conv1d(convolved, convolved, config.conv_size, groups=convolved)
        self.A_log, self.dt_bias = (nn.Parameter(torch.zeros(config.heads)) for _ in range(2))
        self.D = nn.Parameter(torch.ones(config.heads))
        self.norm, self.out_proj = nn.RMSNorm(inner, eps=1e-5), nn.Linear(inner, width, bias=False)

    def forward(self, states: Tensor, start: Tensor) -> Tensor:
        """`states` are [blocks, slots, width], and `start` is [blocks, heads, head size, state size]."""
        config, sizes = self._config, self._sizes
        gate, mixed, steps = self.in_proj(states).float().split([sizes[0], sum(sizes), config.heads], dim=-1)
        inputs, *shared = nn.functional.silu(self._convolved(mixed)).split(sizes, dim=-1)
        inputs = inputs.unflatten(-1, (config.heads, -1)).transpose(1, 2)
        writes, reads = (
            one.unflatten(-1, (config.groups, -1)).transpose(1, 2).repeat_interleave(config.heads // config.groups, 1)
            for one in shared
        )
        steps = nn.functional.softplus(steps + self.dt_bias).mT
        with torch.autocast(states.device.type, enabled=False):
            outputs = scan(inputs, steps, -self.A_log.float().exp(), writes, reads, start.float())
        outputs = (outputs + self.D[:, None, None] * inputs).transpose(1, 2).flatten(2) * nn.functional.silu(gate)
        return self.out_proj(self.norm(outputs.to(states)))

    def _convolved(self, mixed: Tensor) -> Tensor:
        """For so few slots, a sum of shifted copies is faster than a library's convolution."""
        kernel, slots = self.conv1d.weight[:, 0].T.float().contiguous(), mixed.shape[1]
        padded, total = nn.functional.pad(mixed, (0, 0, len(kernel) - 1, 0)), self.conv1d.bias
        assert total is not None
        for shift, weights in enumerate(kernel):
            total = torch.addcmul(total, padded[:, shift : shift + slots], weights)
        return total


def scan(inputs: Tensor, steps: Tensor, rates: Tensor, writes: Tensor, reads: Tensor, start: Tensor) -> Tensor:
    """The recurrence for all slots at once, in Mamba-2's dual form. Tensors are [blocks, heads, slots, ...]."""
    decay = (steps * rates[:, None]).cumsum(dim=-1)
    is_later = torch.ones((decay.shape[-1],) * 2, dtype=torch.bool, device=decay.device).triu(1)
    between = (decay[..., None] - decay[..., None, :]).masked_fill(is_later, -torch.inf).exp()
    return (reads @ writes.mT * between * steps[..., None, :]) @ inputs + decay.exp()[..., None] * (reads @ start.mT)

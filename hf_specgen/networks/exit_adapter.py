"""Maps what a model's early layers leave to what its last layer would, for the model's own final norm and head."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn


class ExitAdapter(nn.Module):
    mean: Tensor
    spread: Tensor
    size: Tensor

    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.direct = nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, inner), nn.Linear(inner, width, bias=False)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        self.register_buffer("size", torch.ones(width))  # of each channel of the last layer's states

    @classmethod
    def from_weights(cls, weights: Mapping[str, Tensor]) -> "ExitAdapter":
        inner, width = weights["up.weight"].shape
        with torch.device("meta"):  # random initial weights would use up the caller's random numbers
            adapter = cls(width, inner)
        adapter.load_state_dict({name: weight.float() for name, weight in weights.items()}, assign=True)
        return adapter.requires_grad_(False).eval()

    def rounded_weights(self, prefix: str) -> dict[str, Tensor]:
        """As they are saved: matrices in 16 bits."""
        return {name: one.half() if one.ndim > 1 else one for name, one in self.state_dict(prefix=prefix).items()}

    def features(self, states: Tensor) -> Tensor:
        """A few channels and tokens are thousands of times larger than the rest, so both are evened out."""
        return (unit_size(states) - self.mean) / self.spread

    def forward(self, states: Tensor) -> Tensor:
        features = self.features(states)
        hidden = nn.functional.dropout(nn.functional.gelu(self.up(features)), 0.1, self.training)
        return ((self.direct(features) + self.down(hidden)) * self.size).to(states.dtype)


def unit_size(states: Tensor) -> Tensor:
    return nn.functional.rms_norm(states.float(), states.shape[-1:], eps=1e-12)

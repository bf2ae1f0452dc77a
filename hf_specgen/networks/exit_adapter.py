"""Maps an early layer's hidden states to an estimate of the last layer's, for the model's own final norm and head."""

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
        # The standard deviation of each channel of the last layer's normalised states.
        self.register_buffer("size", torch.ones(width))

    @classmethod
    def from_weights(cls, weights: Mapping[str, Tensor]) -> "ExitAdapter":
        inner, width = weights["up.weight"].shape
        with torch.device("meta"):  # random initialisation would advance the caller's random number generator
            adapter = cls(width, inner)
        adapter.load_state_dict({name: weight.float() for name, weight in weights.items()}, assign=True)
        return adapter.requires_grad_(False).eval()

    def rounded_weights(self, prefix: str) -> dict[str, Tensor]:
        """The weights in their saved form, with the matrices in float16."""
        return {name: one.half() if one.ndim > 1 else one for name, one in self.state_dict(prefix=prefix).items()}

    def features(self, states: Tensor) -> Tensor:
        """Normalises each token and each channel, because a few of them are thousands of times larger than the rest."""
        return (unit_size(states) - self.mean) / self.spread

    def forward(self, states: Tensor) -> Tensor:
        features = self.features(states)
        hidden = nn.functional.dropout(nn.functional.gelu(self.up(features)), 0.1, self.training)
        return ((self.direct(features) + self.down(hidden)) * self.size).to(states.dtype)


def unit_size(states: Tensor) -> Tensor:
    return nn.functional.rms_norm(states.float(), states.shape[-1:], eps=1e-12)

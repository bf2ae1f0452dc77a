"""Records, for each token sampled from the mixture, the values that the ensemble head's loss needs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..api.tasks import Attempt
from ..verifiers.diversed.mixture import divergence, mix, total_variation
from ..verifiers.diversed.verifier import Mixing
from .shards import Shard

# Each token's divergence is stored at these mixture weights, and interpolated linearly in between. The divergence is
# convex in the weight, so the interpolation can only overestimate it.
KNOTS = torch.tensor([1e-3, 0.01, 0.03, 0.07, 0.13, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1.0])


class Recorder:
    """Called by an `EnsembleVerifier` for each token that it chooses from a mixture."""

    def __init__(self, width: int) -> None:
        self._rows: list[int] = []
        self._features = [torch.zeros(0, width, dtype=torch.bfloat16)]
        self._numbers = [torch.zeros(0, 4 + len(KNOTS))]

    def __call__(self, mixing: Mixing) -> None:
        target, draft, token = mixing.target_probs, mixing.draft_probs, mixing.token
        assert mixing.features is not None
        support = target.nonzero()[:, 0]
        mixtures = mix(target[support], draft[support], KNOTS[:, None].to(target))
        single = [target[token], draft[token], target.new_tensor(mixing.weight), total_variation(target, draft)]
        self._rows.append(mixing.row)
        self._features.append(mixing.features.cpu().bfloat16()[None])
        self._numbers.append(torch.cat([torch.stack(single), divergence(target[support], mixtures)]).cpu()[None])

    def shard(self, attempts: Sequence[Attempt], samples: int) -> Shard:
        """Each problem has `samples` consecutive answers. An answer's baseline is the mean reward of the other ones."""
        rewards = torch.tensor([one.reward for one in attempts]).view(-1, samples)
        advantages = (rewards - (rewards.sum(dim=1, keepdim=True) - rewards) / max(samples - 1, 1)).flatten()
        numbers = torch.cat(self._numbers)
        columns = dict(zip(("target", "draft", "weight", "distance"), numbers.T, strict=False))
        return {
            **{name: column.clone() for name, column in columns.items()},
            "divergences": numbers[:, 4:].clone(),
            "features": torch.cat(self._features),
            "advantage": advantages[self._rows],
            "lengths": torch.tensor([one.tokens for one in attempts]),
        }


def divergence_at(weights: Tensor, divergences: Tensor) -> Tensor:
    knots = KNOTS.to(weights)
    left = (torch.bucketize(weights.detach(), knots) - 1).clamp(0, len(knots) - 2)
    low, high = divergences.gather(1, torch.stack([left, left + 1], dim=1)).T
    return torch.lerp(low, high, (weights - knots[left]) / (knots[left + 1] - knots[left]))

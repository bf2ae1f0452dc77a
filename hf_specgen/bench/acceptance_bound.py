"""Compares a verifier's acceptance rate with the highest that any lossless verifier could reach."""

import torch
from torch import Tensor

from ..core.tree import Tree
from ..verifiers import optimal_acceptance


class AcceptanceRecorder:
    """Called by a `RejectionVerifier` at each position.

    It only stores the distributions. `take` computes the bounds later, so that they do not add to the measured time.
    """

    def __init__(self, scheme: str) -> None:
        self._scheme = scheme
        self._notes: list[tuple[Tensor, Tensor, int, float, bool]] = []

    def __call__(self, tree: Tree, node: int, target_probs: Tensor, token: int) -> None:
        if (draw := tree.distributions.get(node)) is not None:
            support, children = draw.probs.nonzero()[:, 0], [tree.tokens[child] for child in tree.children(node)]
            target = target_probs[support.to(target_probs.device)].cpu()
            # If the draft distribution has fewer tokens than the node has children, the extra children were not
            # sampled. Their target probability adds directly to the bound.
            added = sum(target_probs[child].item() for child in children if draw.probs[child] == 0)
            self._notes.append((target, draw.probs[support].cpu(), len(children), added, token in children))

    def take(self) -> tuple[int, int, float]:
        """Returns and clears three totals: positions with drafts, positions that accepted one, and the bounds' sum."""
        notes, self._notes = self._notes, []
        bounds = [self._bound(*note[:3]) + note[3] for note in notes]
        return len(notes), sum(note[4] for note in notes), sum(bounds)

    def _bound(self, target: Tensor, draft: Tensor, drafts: int) -> float:
        undraftable = (1 - target.sum(dim=0, keepdim=True)).clamp(min=0)
        padded = torch.cat([draft, torch.zeros(1)])
        return optimal_acceptance(torch.cat([target, undraftable]), padded, drafts, self._scheme)

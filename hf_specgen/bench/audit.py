"""How near a verifier comes to the best possible acceptance."""

import torch
from torch import Tensor

from ..tree import Tree
from ..verifiers import optimal_acceptance


class Audit:
    """Watches a `RejectionVerifier`. It only takes notes while the clock runs."""

    def __init__(self, scheme: str) -> None:
        self._scheme = scheme
        self._notes: list[tuple[Tensor, Tensor, int, bool]] = []

    def __call__(self, tree: Tree, node: int, target_probs: Tensor, token: int) -> None:
        if (draw := tree.draws.get(node)) is not None:
            support, children = draw.probs.nonzero()[:, 0], [tree.tokens[child] for child in tree.children(node)]
            target = target_probs[support.to(target_probs.device)]
            self._notes.append((target.cpu(), draw.probs[support].cpu(), len(children), token in children))

    def take(self) -> tuple[int, int, float]:
        """Since the last time: the positions with drafts, those where one was accepted, and the sum of their bounds."""
        notes, self._notes = self._notes, []
        bounds = [self._bound(*note[:3]) for note in notes]
        return len(notes), sum(note[3] for note in notes), sum(bounds)

    def _bound(self, target: Tensor, draft: Tensor, drafts: int) -> float:
        undraftable = (1 - target.sum(dim=0, keepdim=True)).clamp(min=0)
        padded = torch.cat([draft, torch.zeros(1)])
        return optimal_acceptance(torch.cat([target, undraftable]), padded, drafts, self._scheme)

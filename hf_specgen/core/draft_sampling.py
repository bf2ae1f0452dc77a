"""How a verifier wants its drafts drawn, and the random choices that drafters and verifiers make."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from .tree import DraftDistribution, Tree

# All children drawn without replacement; the likeliest ones and one drawn; or the likeliest alone.
Scheme = Literal["without-replacement", "greedy", "top"]


def flip(chance: float) -> bool:
    return torch.rand(()).item() < chance


def pick(weights: Tensor) -> int:
    support = weights.nonzero()[:, 0]  # after top-k, far quicker than one random number for every token
    return int(support[torch.multinomial(weights[support], 1)])


@dataclass(frozen=True)
class DraftSampling:
    name: str  # of the rule, whose acceptance is learned apart from the others'
    scheme: Scheme
    warp: Callable[[Tensor], Tensor]
    branches: bool = True
    with_states: bool = False

    def children(
        self, logits: Tensor, probs: Tensor, count: int, state: Tensor | None
    ) -> tuple[list[int], DraftDistribution]:
        """Exactly `count` different tokens. Where the distribution runs out, the next likeliest are chosen."""
        chosen = count if self.scheme == "top" else count - 1 if self.scheme == "greedy" else 0
        tokens, left = logits.topk(chosen).indices.tolist() if chosen else [], probs.clone()
        left[tokens] = 0
        while len(tokens) < count and left.any():
            tokens.append(pick(left))
            left[tokens[-1]] = 0
        draw = DraftDistribution(logits, probs, tokens[chosen:], state)
        if len(tokens) < count:
            tokens += [token for token in logits.topk(count).indices.tolist() if token not in tokens]
        return tokens[:count], draw


def trials(tree: Tree, parent: int) -> Iterator[tuple[int, Tensor]]:
    """Each child, drawn ones first, with the distribution that it really came from."""
    if (draw := tree.distributions.get(parent)) is None:
        return
    children = {tree.tokens[node]: node for node in tree.children(parent)}
    chosen, left = [token for token in children if token not in draw.drawn], draw.probs.clone()
    left[chosen] = 0
    for token in draw.drawn:
        yield children[token], left / left.sum()
        left[token] = 0
    for token in chosen:
        certain = torch.zeros_like(left)
        certain[token] = 1
        yield children[token], certain

"""How a verifier wants its drafts to be sampled, and the random choices that drafters and verifiers make."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Generator, Tensor

from .device_drafts import DeviceRule
from .tree import DraftDistribution, Tree

# A node's children are all sampled without replacement; or are the likeliest tokens and one sampled token; or are
# only the likeliest tokens.
Scheme = Literal["without-replacement", "greedy", "top"]


def bernoulli(probability: float, generator: Generator | None = None) -> bool:
    device = "cpu" if generator is None else generator.device
    return torch.rand((), generator=generator, device=device).item() < probability


def categorical(weights: Tensor, generator: Generator | None = None) -> int:
    weights = weights if generator is None else weights.to(generator.device)
    support = weights.nonzero()[:, 0]  # after top-k, this is far quicker than a random number for every token
    return int(support[torch.multinomial(weights[support], 1, generator=generator)])


@dataclass(frozen=True)
class DraftSampling:
    name: str  # of the verifier's rule; acceptance rates are learned for each rule separately
    scheme: Scheme
    warp: Callable[[Tensor], Tensor]  # applies the call's temperature, top-k and the like to logits
    branches: bool = True
    needs_hidden_states: bool = False
    device_rule: DeviceRule | None = None  # the verifier's rule for all nodes at once, if it has such a form

    def children(
        self, logits: Tensor, probs: Tensor, count: int, hidden_state: Tensor | None, generator: Generator | None = None
    ) -> tuple[list[int], DraftDistribution]:
        """Exactly `count` different tokens. If fewer can be sampled, the next likeliest make up the number."""
        chosen = count if self.scheme == "top" else count - 1 if self.scheme == "greedy" else 0
        tokens, left = logits.topk(chosen).indices.tolist() if chosen else [], probs.clone()
        left[tokens] = 0
        while len(tokens) < count and left.any():
            tokens.append(categorical(left, generator))
            left[tokens[-1]] = 0
        distribution = DraftDistribution(logits, probs, tokens[chosen:], hidden_state)
        if len(tokens) < count:
            tokens += [token for token in logits.topk(count).indices.tolist() if token not in tokens]
        return tokens[:count], distribution


def children_with_probs(tree: Tree, parent: int) -> Iterator[tuple[int, Tensor]]:
    """Each child, sampled ones first, with the distribution that it really came from."""
    if (distribution := tree.distributions.get(parent)) is None:
        return
    children = {tree.tokens[node]: node for node in tree.children(parent)}
    chosen, left = [token for token in children if token not in distribution.sampled], distribution.probs.clone()
    left[chosen] = 0
    for token in distribution.sampled:
        yield children[token], left / left.sum()
        left[token] = 0
    for token in chosen:
        certain = torch.zeros_like(left)
        certain[token] = 1
        yield children[token], certain

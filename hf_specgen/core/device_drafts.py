"""What a drafter and a model's runner know of each other when trees are built inside the round's CUDA graph."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from .fixed_layout import MaskSize
from .tree import Tree

Arrays = dict[str, NDArray[Any]]
Tensors = dict[str, Tensor]
Buffer = Callable[[str, tuple[int, ...], torch.dtype], Tensor]  # the same arguments always give the same memory
TOKENS, PARENTS, DEPTHS, BITS = range(4)  # the rows of a table of nodes; the ancestor bits take all further ones


class SampledChildren(NamedTuple):
    """For each node: how its children were sampled. A child with a share of 0 was not."""

    probs: Tensor  # [nodes, candidates]: the drafter's distribution, without the children that were not sampled
    candidates: Tensor  # the tokens that those belong to
    tokens: Tensor  # [nodes, children], in the order in which they were sampled
    shares: Tensor  # their `probs`
    masses: Tensor  # what was left of `probs` when each was sampled
    uniforms: Tensor  # a random number for each

    def at(self, places: Tensor) -> "SampledChildren":
        """A place of -1 gives a node without children."""
        found = SampledChildren(*(part[places] for part in self))
        return found._replace(shares=found.shares * (places >= 0)[:, None])


# From the target's probabilities, their tokens, the children and the vocabulary's size. It gives each node's accepted
# child or -1, and the distribution to sample from in that case.
DeviceRule = Callable[[Tensor, Tensor, SampledChildren, int], tuple[Tensor, Tensor]]


class DeviceTrees(NamedTuple):
    table: Tensor  # [3 + words, rows × nodes]. The first nodes of a row, however many, form a tree
    downloads: Tensors  # what `DeviceDrafts.finish` needs
    children: SampledChildren | None = None  # if they were sampled
    places: Tensor | None = None  # [rows × nodes]: where each node is in `children`, or -1 if it has none


class Prepared(NamedTuple):
    frozen: Hashable  # all that `build` depends on, apart from its inputs
    arrays: Arrays
    most_slots: int  # that one of its sequences attends to


class DeviceDrafts(Protocol):
    """One round's drafts for some sequences. Until the round has run, their trees only stand for a size."""

    keys: list[int]  # one for each row
    depths: list[int]  # that each row's tree can reach
    nodes: int  # of each row
    rule: DeviceRule | None
    refuse: Callable[[str], None]  # told why `build` could not be recorded, so that the host drafts from now on

    def prepare(self, trees: Mapping[int, Tree], buffer: Buffer) -> Prepared: ...

    def build(self, inputs: Tensors, mask_size: MaskSize) -> DeviceTrees:
        """This is recorded. It may run several times, and must give the same result each time."""

    def finish(self, downloads: Arrays) -> dict[int, Tree]: ...

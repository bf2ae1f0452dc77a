"""Recurrent layers on a tree, without a state for each node.

After a path, the state is the committed one, decayed, plus one outer product of a key and a value for each node. So a
node's output follows from the committed state and its ancestors' keys and values, much as in attention. This is the
chunked form of the gated delta rule (arXiv 2412.06464) and of Mamba-2 (arXiv 2405.21060), under a tree's mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...utils.machine import send


class TreeShape:
    """The nodes of one tree so far. Those from `start` on are in this pass."""

    def __init__(self, parents: Sequence[int], start: int) -> None:
        self.parents, self.start = parents, start
        self._tensors: dict[tuple[int, torch.device], Tensor] = {}  # every layer needs the same ones

    @cached_property
    def _ancestors(self) -> np.ndarray:
        found = np.eye(len(self.parents), dtype=bool)
        for node, parent in enumerate(self.parents[1:], start=1):
            found[node] |= found[parent]
        return found

    def ancestors(self, device: torch.device) -> Tensor:
        """[new nodes, nodes], where a node counts as its own ancestor."""
        if (0, device) not in self._tensors:
            self._tensors[0, device] = send(self._ancestors[self.start :], device)
        return self._tensors[0, device]

    def windows(self, size: int, device: torch.device) -> Tensor:
        """[size, new nodes]: the tokens up to each node, as indices into so many committed ones and the nodes."""
        if (size, device) not in self._tensors:
            before = np.concatenate([np.arange(-1, size - 1), np.add(self.parents, size)])
            rows = [np.arange(self.start, len(self.parents)) + size]
            while len(rows) < size:
                rows.insert(0, before[rows[0]])
            self._tensors[size, device] = send(np.stack(rows), device)
        return self._tensors[size, device]


@dataclass
class ConvNodes:
    inputs: Tensor  # [nodes, channels]

    def committed(self, state: Tensor, path: Sequence[int]) -> Tensor:
        """`state` is [1, channels, kernel size]: the latest inputs."""
        size = state.shape[-1]
        return torch.cat([state[0].T[len(path) :], self.inputs[list(path[-size:])]]).T[None]


def convolve(
    state: Tensor, earlier: ConvNodes | None, shape: TreeShape, inputs: Tensor, weight: Tensor
) -> tuple[Tensor, ConvNodes]:
    """A causal convolution along each new node's path. `weight` is [kernel size, 1, channels]."""
    if shape.start and earlier is not None:
        inputs = torch.cat([earlier.inputs[: shape.start], inputs])
    windows = torch.cat([state[0].T, inputs])[shape.windows(len(weight), inputs.device)]
    return (windows * weight).sum(dim=0), ConvNodes(inputs)


@dataclass
class ScanNodes:
    """Each tensor starts with [heads, nodes]."""

    keys: Tensor
    values: Tensor  # as they are written to the state
    gates: Tensor  # the logarithm of each node's decay
    is_transposed: bool  # Mamba-2 keeps its state as [value size, key size]

    def committed(self, state: Tensor, path: Sequence[int]) -> Tensor:
        nodes = list(path)
        decays = self.gates[:, nodes].cumsum(dim=1)[..., None]
        keys, values = self.keys[:, nodes] * (decays[:, -1:] - decays).exp(), self.values[:, nodes]
        rows, columns = (values, keys) if self.is_transposed else (keys, values)
        return (state[0] * decays[:, -1:].exp()).to(keys).baddbmm_(rows.mT, columns)[None]


def scan(
    state: Tensor, earlier: ScanNodes | None, shape: TreeShape, queries: Tensor, new: ScanNodes, betas: Tensor | None
) -> tuple[Tensor, ScanNodes]:
    """The outputs of the new nodes, [heads, nodes, value size]. With `betas`, values are written by the delta rule."""
    start, count, sees = shape.start, queries.shape[1], shape.ancestors(queries.device)

    def with_earlier(name: str, own: Tensor) -> Tensor:
        return torch.cat([getattr(earlier, name)[:, :start].to(own), own], dim=1) if start else own

    keys, gates = with_earlier("keys", new.keys), with_earlier("gates", new.gates)
    # From the committed state to a node, and from each of its ancestors. Differences of sums would lose precision.
    on_path = gates[:, None] * sees
    onwards = on_path.flip(-1).cumsum(dim=-1).flip(-1)
    from_state, between = onwards[..., :1].exp(), torch.nn.functional.pad(onwards[..., 1:], (0, 1)).exp() * sees

    readers = queries if betas is None else torch.cat([queries, new.keys], dim=1)
    recalled = readers @ (state[0].mT if new.is_transposed else state[0]).to(readers)
    scores, values = readers @ keys.mT, new.values
    if betas is not None:
        overlaps = scores[:, count:] * between * betas[..., None]
        values = betas[..., None] * (values - from_state * recalled[:, count:])
        if start and earlier is not None:
            values = values - overlaps[..., :start] @ earlier.values[:, :start].to(values)
        if count > 1:
            values = torch.linalg.solve_triangular(overlaps[..., start:], values, upper=False, unitriangular=True)
    values = with_earlier("values", values)
    outputs = torch.baddbmm(from_state * recalled[:, :count], scores[:, :count] * between, values)
    return outputs, ScanNodes(keys, values, gates, new.is_transposed)

"""EAGLE-3 as a tree drafter."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...core.tree import TokenPath
from ...runner.replay import ReplayBatch
from ..base import DraftOutput
from ..device import DeviceSteps
from ..network.drafter import NetworkDrafter, NetworkState
from .steps import Eagle3Steps


class Eagle3Drafter(NetworkDrafter):
    """EAGLE-3 (arXiv 2503.01840). Lossless. On the host its tree grows best-first, not level by level."""

    method = "eagle3"
    max_depth = 8  # training unrolls seven steps after the first
    paths_per_step = 10

    def keys_values(self, network: Any, aux_states: Tensor, following: list[int], first: int) -> Tensor:
        return network.read(aux_states, torch.tensor(following, device=aux_states.device), first, self.shared)

    def device_steps(self, target: ReplayBatch) -> DeviceSteps | None:
        return Eagle3Steps.of(self, target)

    def next_logits(self, paths: Mapping[NetworkState, list[TokenPath]]) -> dict[NetworkState, DraftOutput]:
        outputs: dict[NetworkState, DraftOutput] = {}
        for state, own in paths.items():
            state.read()
            with state.with_kernels(self.modules) as modules:
                if own == [()]:
                    state.scratch = _Steps(modules.network, state)
                normed = state.scratch.run(modules.network, own, self.shared)
                outputs[state] = self.output(modules.head(normed.to(modules.head.weight)), normed)
        return outputs


class _Steps:
    """One round's steps for one sequence.

    Their keys and values are dropped with the round: accepted tokens are read again, with the target's true states.
    """

    def __init__(self, network: Any, state: NetworkState) -> None:
        self._root = state.tokens[-1]
        self._context, self._position = state.cache.keys_values[..., :-1, :], state.cache.end - 1
        self._start = network.project(state.cache.newest_aux_states)[0]
        self._earlier = self._context[..., :0, :]
        self._states: dict[TokenPath, Tensor] = {}  # in the order of `_earlier`

    def run(self, network: Any, paths: list[TokenPath], shared: Any) -> Tensor:
        device, columns = self._start.device, [*self._states, *paths]
        normed, states, self._earlier = network(
            torch.stack([self._states[path[:-1]] if path else self._start for path in paths]),
            torch.tensor([path[-1] if path else self._root for path in paths], device=device),
            torch.tensor([self._position + len(path) for path in paths], device=device),
            self._context,
            self._earlier,
            torch.tensor([[path[: len(other)] == other for other in columns] for path in paths], device=device),
            shared,
        )
        self._states.update(zip(paths, states, strict=True))
        return normed

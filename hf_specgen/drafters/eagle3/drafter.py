"""EAGLE-3 as a tree drafter."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.top_k import TopK, exact_top_k_of
from ...core.tree import TokenPath
from ..base import Reading
from ..network.drafter import NetworkDrafter, NetworkState
from ..network.forecast import Forecast


class Eagle3Drafter(NetworkDrafter):
    """EAGLE-3 (arXiv 2503.01840). Lossless. Its tree is grown best-first, not level by level as in the paper."""

    method = "eagle3"

    def keys_values(self, network: Any, features: Tensor, following: list[int], first: int) -> Tensor:
        return network.read(features, torch.tensor(following, device=features.device), first, self.shared)

    def forecasts(self, modules: Any, states: Sequence[NetworkState]) -> list[Forecast]:
        return [StepForecast(self, modules, state) for state in states]


class StepForecast:
    """Its own keys and values end with the round: accepted tokens are read again, with the target's true states."""

    depth = 8  # training unrolls seven steps after the first
    width = 10

    def __init__(self, drafter: Eagle3Drafter, modules: Any, state: NetworkState) -> None:
        self._drafter, self._modules, self._root = drafter, modules, state.tokens[-1]
        self._context, self._position = state.context.keys_values[..., :-1, :], state.context.end - 1
        self._start = modules.network.project(state.context.newest_features)[0]
        self._earlier = self._context[..., :0, :]
        self._states: dict[TokenPath, Tensor] = {}  # in the order of `_earlier`

    def predict(self, paths: list[TokenPath], count: int) -> list[TopK]:
        return exact_top_k_of(self.read(paths).logits, count, self._drafter.draft_tokens)

    def read(self, paths: list[TokenPath]) -> Reading:
        device, head, columns = self._start.device, self._modules.head, [*self._states, *paths]
        normed, states, self._earlier = self._modules.network(
            torch.stack([self._states[path[:-1]] if path else self._start for path in paths]),
            torch.tensor([path[-1] if path else self._root for path in paths], device=device),
            torch.tensor([self._position + len(path) for path in paths], device=device),
            self._context,
            self._earlier,
            torch.tensor([[path[: len(other)] == other for other in columns] for path in paths], device=device),
            self._drafter.shared,
        )
        self._states.update(zip(paths, states, strict=True))
        return Reading(head(normed.to(head.weight)), normed)

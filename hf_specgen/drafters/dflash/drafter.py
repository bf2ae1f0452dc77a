"""DFlash: one pass drafts a whole block."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.top_k import TopK, exact_top_k_of
from ...core.tree import TokenPath
from ...networks.dflash import Blocks
from ..base import Reading
from ..network.drafter import NetworkDrafter, NetworkState
from ..network.forecast import Forecast


class DFlashDrafter(NetworkDrafter):
    """DFlash (arXiv 2602.06036) with `shape="chain"`, and DDTree (arXiv 2604.12989) otherwise. Lossless.

    The rows of a batch share one pass of the network.
    """

    method = "dflash"

    def keys_values(self, network: Any, features: Tensor, following: list[int], first: int) -> Tensor:
        return network.read(features, first)

    def forecasts(self, modules: Any, states: Sequence[NetworkState]) -> list[Forecast]:
        device = modules.network.fc.weight.device
        places = torch.tensor([[[state.context.end], [state.tokens[-1]]] for state in states], device=device)
        texts = [
            Blocks(state.context.keys_values, state.context.first, *place)
            for state, place in zip(states, places, strict=True)
        ]
        slots = modules.network(texts, self.shared)
        logits = modules.head(slots.to(modules.head.weight)).float()
        return [self._forecast(*block) for block in zip(logits, slots, strict=True)]

    def _forecast(self, logits: Tensor, slots: Tensor) -> Forecast:
        return SlotForecast(logits, slots, self.draft_tokens)


class SlotForecast:
    """A slot predicts the same whichever tokens come before it."""

    width = 1

    def __init__(self, logits: Tensor, slots: Tensor, tokens: Tensor | None) -> None:
        self.depth, self._logits, self._slots, self._tokens = len(logits), logits, slots, tokens
        self._predictions: list[TopK] = []

    def predict(self, paths: list[TokenPath], count: int) -> list[TopK]:
        self._predictions = self._predictions or exact_top_k_of(self._logits, count, self._tokens)
        return [self._predictions[len(path)] for path in paths]

    def read(self, paths: list[TokenPath]) -> Reading:
        depths = [len(path) for path in paths]
        return Reading(self._logits[depths], self._slots[depths])

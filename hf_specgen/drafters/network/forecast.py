"""What a network predicts in one round."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ...core.top_k import TopK
from ...core.tree import TokenPath
from ..base import Reading


class Forecast(Protocol):
    """One round's predictions for one text."""

    depth: int  # the most drafts in a row
    width: int  # how many nodes are worth asking for at once

    def predict(self, paths: list[TokenPath], count: int) -> list[TopK]:
        """The `count` likeliest tokens after each path. A path's parent has been asked for before."""

    def read(self, paths: list[TokenPath]) -> Reading:
        """Instead, all logits over the draft vocabulary."""


class NetworkOutlook:
    """The forecasts of a batch, as distributions over the whole vocabulary."""

    branches = True

    def __init__(self, forecasts: Sequence[Forecast | None], tokens: Tensor | None, size: int) -> None:
        self._forecasts, self._tokens, self._size = forecasts, tokens, size
        self.depth = max((forecast.depth for forecast in forecasts if forecast is not None), default=0)

    def read(self, paths: Sequence[list[TokenPath]]) -> list[Reading | None]:
        return [
            self._widened(forecast.read(own)) if own and forecast is not None else None
            for forecast, own in zip(self._forecasts, paths, strict=True)
        ]

    def _widened(self, reading: Reading) -> Reading:
        if self._tokens is None:
            return reading
        logits = reading.logits.new_full((len(reading.logits), self._size), -torch.inf)
        return Reading(logits.index_copy_(1, self._tokens.to(logits.device), reading.logits), reading.states)

"""DeLS-Spec: a tiny local head corrects DFlash's block from left to right."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...checkpoints import Contents
from ...checkpoints.local_heads import LoadedHead
from ...checkpoints.networks import COUNTS, with_network
from ...core.top_k import TopK, exact_top_k_of
from ...core.tree import TokenPath
from ...networks.dflash import DFlash
from ..base import Reading, Settings
from ..dflash.drafter import DFlashDrafter
from ..network.forecast import Forecast
from .fusion import LongShortFusion, Schedule


class DeLSDrafter(DFlashDrafter):
    """DeLS-Spec (arXiv 2607.07409) with `shape="chain"`. Lossless.

    Beyond the paper, each node of a tree carries its own state of the head, so every branch is fused.
    """

    method = "dels"

    def __init__(
        self,
        model: Any,
        settings: Settings,
        network: DFlash,
        head: LoadedHead,
        saved: Contents | None = None,
        retrieval: bool = False,
        alpha: Schedule | None = None,
        beta: Schedule | None = None,
    ) -> None:
        super().__init__(model, settings, network, saved, retrieval)
        self._head, self.fusion = head, LongShortFusion(head, self.shared, alpha, beta, tokens=self.draft_tokens)
        fused = network.config.drafts - 1
        for name in ("alpha", "beta"):
            if (count := len(getattr(self.fusion, name))) not in (1, fused):
                raise ValueError(
                    f"`{name}` has {count} values, and this drafter fuses {fused} drafts: give as many, or just one."
                )

    def _forecast(self, logits: Tensor, slots: Tensor) -> Forecast:
        return FusedForecast(logits, slots, self.draft_tokens, self.fusion)

    def contents(self) -> Contents:
        own, counts = with_network(super().contents(), self._head.network), self._head.counts
        weights = {"alpha": list(self.fusion.alpha), "beta": list(self.fusion.beta)}
        tensors = own.tensors if counts is None else own.tensors | {COUNTS: counts}
        return replace(own, tensors=tensors, options=own.options | weights)


class FusedForecast:
    width = 8

    def __init__(self, logits: Tensor, slots: Tensor, tokens: Tensor | None, fusion: LongShortFusion) -> None:
        self.depth, self._logits, self._tokens, self._fusion = len(logits), logits, tokens, fusion
        self._slots = slots
        self._states: dict[TokenPath, Tensor] = {}

    def predict(self, paths: list[TokenPath], count: int) -> list[TopK]:
        return exact_top_k_of(self.read(paths).logits, count, self._tokens)

    def read(self, paths: list[TokenPath]) -> Reading:
        depths = [len(path) for path in paths]
        logits = self._logits[depths]
        if paths != [()]:  # the first draft is DFlash's alone, and the head never reads the anchor
            before = None
            if max(depths) > 1:
                zero = torch.zeros_like(next(iter(self._states.values())))
                before = torch.stack([self._states.get(path[:-1], zero) for path in paths])
            states = self._fusion.read(torch.tensor([path[-1:] for path in paths]), before)
            self._states.update(zip(paths, states, strict=True))
            logits = self._fusion.fuse(logits, states, depths)
        return Reading(logits, self._slots[depths])

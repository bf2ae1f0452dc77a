"""DeLS-Spec: a tiny local head corrects DFlash's block from left to right."""

from dataclasses import replace
from typing import Any

import torch

from ...checkpoints import Contents
from ...checkpoints.local_heads import LoadedHead
from ...checkpoints.networks import COUNTS, with_network
from ...core.tree import TokenPath
from ...networks.dflash import DFlash
from ...runner.replay import ReplayBatch
from ..base import DraftOutput, Settings
from ..device import DeviceSteps
from ..dflash.drafter import Block, DFlashDrafter
from .fusion import LongShortFusion, Schedule
from .steps import DeLSSteps


class DeLSDrafter(DFlashDrafter):
    """DeLS-Spec (arXiv 2607.07409) with `shape="chain"`. Lossless.

    Beyond the paper, each node of a tree carries its own state of the head, so every branch is fused.
    """

    method = "dels"
    paths_per_step = 8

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

    def device_steps(self, target: ReplayBatch) -> DeviceSteps | None:
        return DeLSSteps.of(self, target)

    def _after(self, block: Block, paths: list[TokenPath]) -> DraftOutput:
        depths, known = [len(path) for path in paths], block.by_path
        logits = block.output.logits[depths]
        if paths != [()]:  # the first draft is DFlash's alone, and the head never reads the root
            before = None
            if max(depths) > 1:
                zero = torch.zeros_like(next(iter(known.values())))
                before = torch.stack([known.get(path[:-1], zero) for path in paths])
            states = self.fusion.read(torch.tensor([path[-1:] for path in paths]), before)
            known.update(zip(paths, states, strict=True))
            logits = self.fusion.fuse(logits, states, depths)
        return self.output(logits, block.output.hidden_states[depths])

    def contents(self) -> Contents:
        own, counts = with_network(super().contents(), self._head.network), self._head.counts
        weights = {"alpha": list(self.fusion.alpha), "beta": list(self.fusion.beta)}
        tensors = own.tensors if counts is None else own.tensors | {COUNTS: counts}
        return replace(own, tensors=tensors, options=own.options | weights)

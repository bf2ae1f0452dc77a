"""DeLS-Spec: a tiny local head corrects DFlash's block from left to right."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch

from ...checkpoints import Contents
from ...checkpoints.local_heads import LoadedHead
from ...checkpoints.networks import COUNTS, with_network
from ...core.tree import TokenPath
from ...networks.dflash import DFlash
from ...runner.replay import ReplayBatch
from ...utils.machine import send
from ..base import DraftOutput, Settings
from ..device import DeviceSteps
from ..dflash.branches import BranchingDrafter, Nodes, Scores, handed_to
from ..dflash.drafter import Block, DFlashDrafter
from ..network.drafter import NetworkState
from .fusion import LongShortFusion, Schedule
from .shortlist import FusedOutput, FusedStep, Shortlist
from .steps import DeLSSteps


class DeLSDrafter(BranchingDrafter):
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
        alpha: Schedule | None = None,
        beta: Schedule | None = None,
        **retrieval: Any,
    ) -> None:
        super().__init__(model, settings, network, saved, **retrieval)
        self._head, self.fusion = head, LongShortFusion(head, self.shared, alpha, beta, tokens=self.draft_tokens)
        fused = network.config.drafts - 1
        for name in ("alpha", "beta"):
            if (count := len(getattr(self.fusion, name))) not in (1, fused):
                raise ValueError(
                    f"`{name}` has {count} values, and this drafter fuses {fused} drafts: give as many, or just one."
                )

    def device_steps(self, target: ReplayBatch) -> DeviceSteps | None:
        return DeLSSteps.of(self, target)

    def rescore(self, network: Any, nodes: Nodes) -> Scores:
        """The first draft is DFlash's alone, and the head never reads the root."""
        if not nodes.depths:
            return Scores(nodes.logits)
        listed, states = Shortlist.of(nodes.logits), self.fusion.step(nodes.tokens, nodes.before)
        fused = self.fusion.fuse(listed.logits, states, nodes.depths, listed.places)
        return Scores(listed.put_into(nodes.logits, fused), states)

    def _after(self, paths: Mapping[NetworkState, list[TokenPath]]) -> dict[NetworkState, DraftOutput]:
        """As `rescore`, but without ever touching the whole vocabulary. All rows start a round together."""
        if [()] in paths.values():
            return DFlashDrafter._after(self, paths)
        depths = {state: [len(path) for path in own] for state, own in paths.items()}
        parts = [[one[own] for one in self._shortlist(state.scratch)] for state, own in depths.items()]
        listed = Shortlist(*(parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))))
        nodes = [(state.scratch, path) for state, own in paths.items() for path in own]
        states = self.fusion.step(send([path[-1] for _, path in nodes], listed.places.device), handed_to(nodes))
        for (block, path), own in zip(nodes, states, strict=True):
            block.by_path[path] = own
        all_depths = [len(path) for _, path in nodes]
        same = all_depths[0] if len(set(all_depths)) == 1 else all_depths
        step = FusedStep(listed, self.fusion.fuse(listed.logits, states, same, listed.places), self.draft_tokens)
        return {
            state: FusedOutput(step, slice(end - len(own), end), state.scratch.output, own)
            for (state, own), end in zip(depths.items(), accumulate(map(len, depths.values())), strict=True)
        }

    @staticmethod
    def _shortlist(block: Block) -> Shortlist:
        block.shortlist = block.shortlist or Shortlist.of(block.output.logits)
        return block.shortlist

    def contents(self) -> Contents:
        own, counts = with_network(super().contents(), self._head.network), self._head.counts
        weights = {"alpha": list(self.fusion.alpha), "beta": list(self.fusion.beta)}
        tensors = own.tensors if counts is None else own.tensors | {COUNTS: counts}
        return replace(own, tensors=tensors, options=own.options | weights)

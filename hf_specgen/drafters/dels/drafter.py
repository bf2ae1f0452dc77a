"""DeLS-Spec: a tiny local head corrects DFlash's block from left to right."""

from dataclasses import replace
from typing import Any

from ...checkpoints import Contents
from ...checkpoints.local_heads import LoadedHead
from ...checkpoints.networks import COUNTS, with_network
from ...networks.dflash import DFlash
from ...runner.replay import ReplayBatch
from ..base import Settings
from ..device import DeviceSteps
from ..dflash.branches import BranchingDrafter, Nodes, Scores
from .fusion import LongShortFusion, Schedule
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
        """The first draft is DFlash's alone, and the head never reads the root. All rows start a round together."""
        if not (nodes.depths if isinstance(nodes.depths, int) else any(nodes.depths)):
            return Scores(nodes.logits)
        states = self.fusion.step(nodes.tokens, nodes.before)
        return Scores(self.fusion.fuse(nodes.logits, states, nodes.depths), states)

    def contents(self) -> Contents:
        own, counts = with_network(super().contents(), self._head.network), self._head.counts
        weights = {"alpha": list(self.fusion.alpha), "beta": list(self.fusion.beta)}
        tensors = own.tensors if counts is None else own.tensors | {COUNTS: counts}
        return replace(own, tensors=tensors, options=own.options | weights)

"""DeLS-Spec: a tiny local head corrects DFlash's block from left to right."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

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
from ..dflash.drafter import Block
from ..network.drafter import NetworkState
from .fusion import LongShortFusion, Schedule
from .shortlist import FusedOutput, FusedStep, Shortlists, put_into, shortlist_of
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
        for name, given in (("alpha", alpha), ("beta", beta)):  # tuned ones may come from a block of another size
            if given is not None and (count := len(getattr(self.fusion, name))) not in (1, fused):
                raise ValueError(
                    f"`{name}` has {count} values, and this drafter fuses {fused} drafts: give as many, or just one."
                )

    def device_steps(self, target: ReplayBatch) -> DeviceSteps | None:
        return DeLSSteps.of(self, target)

    def rescore(self, network: Any, nodes: Nodes) -> Scores:
        """The first draft is DFlash's alone, and the head never reads the root."""
        assert isinstance(nodes.depths, int)  # only the steps on the device call this
        if not nodes.depths:
            return Scores(nodes.logits)
        (listed, places), states = shortlist_of(nodes.logits), self.fusion.step(nodes.tokens, nodes.before)
        return Scores(put_into(nodes.logits, places, self._fused(listed, places, nodes.depths, states)), states)

    def _fused(self, listed: Tensor, places: Tensor, depth: int, states: Tensor) -> Tensor:
        """`listed` and `places` have one row for each of the `states`, or one for all."""
        fixed, rows = self.fusion.terms(listed.to(states.device), places.to(states.device), depth)
        return (fixed + (rows @ self.fusion.features(states)[..., None])[..., 0]).to(listed.device)

    def _after(self, paths: Mapping[NetworkState, list[TokenPath]]) -> dict[NetworkState, DraftOutput]:
        """As `rescore`, but without touching the whole vocabulary again. All rows start a round together."""
        if [()] in paths.values():
            lists = Shortlists([state.scratch.output for state in paths])
            for owner, state in enumerate(paths):
                state.scratch.shortlist = lists, owner
        by_depth: dict[int, list[tuple[Block, TokenPath]]] = {}
        for state, own in paths.items():
            for path in own:
                by_depth.setdefault(len(path), []).append((state.scratch, path))
        found = {}
        for depth, nodes in by_depth.items():  # one depth, unless a copy or a grammar led a row further
            step = self._step(depth, nodes)
            found.update({node: (step, number) for number, node in enumerate(nodes)})
        return {state: FusedOutput([found[state.scratch, path] for path in own]) for state, own in paths.items()}

    def _step(self, depth: int, nodes: list[tuple[Block, TokenPath]]) -> FusedStep:
        lists, owners = nodes[0][0].shortlist[0], [block.shortlist[1] for block, _ in nodes]
        listed, places = lists.logits[depth], lists.places[depth]
        if len(listed) > 1:
            listed, places = listed[owners], places[owners]
        if not depth:
            return FusedStep(lists, depth, owners, listed)
        states = self.fusion.step(send([path[-1] for _, path in nodes], places.device), handed_to(nodes))
        for (block, path), own in zip(nodes, states, strict=True):
            block.by_path[path] = own
        return FusedStep(lists, depth, owners, self._fused(listed, places, depth, states))

    def contents(self) -> Contents:
        own, counts = with_network(super().contents(), self._head.network), self._head.counts
        weights = {"alpha": list(self.fusion.alpha), "beta": list(self.fusion.beta)}
        tensors = own.tensors if counts is None else own.tensors | {COUNTS: counts}
        return replace(own, tensors=tensors, options=own.options | weights)

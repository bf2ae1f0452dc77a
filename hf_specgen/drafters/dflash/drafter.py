"""DFlash: one pass of the network drafts a whole block."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from ...core.top_k import TopK
from ...core.tree import TokenPath
from ...networks.dflash import Blocks
from ...runner.replay import ReplayBatch
from ...utils.machine import send
from ..base import DraftOutput
from ..device import DeviceSteps
from ..network.drafter import NetworkDrafter, NetworkState
from ..network.output import NetworkOutput
from .steps import DFlashSteps


class DFlashDrafter(NetworkDrafter):
    """DFlash (arXiv 2602.06036) with `shape="chain"`, and DDTree (arXiv 2604.12989) otherwise. Lossless.

    The sequences of a batch share one pass of the network.
    """

    method = "dflash"

    @property
    def max_depth(self) -> int:
        return self.modules.network.config.drafts

    def keys_values(self, network: Any, aux_states: Tensor, following: Tensor, positions: Tensor) -> Tensor:
        return network.read(aux_states, positions)

    def device_steps(self, target: ReplayBatch) -> DeviceSteps | None:
        return DFlashSteps.of(self, target)

    def next_logits(self, paths: Mapping[NetworkState, list[TokenPath]]) -> dict[NetworkState, DraftOutput]:
        if starting := [state for state, own in paths.items() if own == [()]]:
            self._draft_blocks(starting)
        return self._after(paths)

    def _draft_blocks(self, states: list[NetworkState]) -> None:
        self.read(states)
        with states[0].with_kernels(self.modules) as modules:
            anchors, tokens = send([(one.cache.end, one.tokens[-1]) for one in states], modules.network.like.device).T
            logits, hidden_states = self.blocks(modules, states, anchors, tokens)
        logits = self.adapted(logits.float(), hidden_states, dict.fromkeys(states, 1))
        for state, *block in zip(states, logits, hidden_states, strict=True):
            state.scratch = Block(self.output(*block))

    def blocks(self, modules: Any, states: list[Any], anchors: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The logits and the head's input, [sequences, drafts, ...], from each root's position and token."""
        texts = [
            Blocks(state.cache.keys_values, state.cache.first, *anchor)
            for state, *anchor in zip(states, anchors.split(1), tokens.split(1), strict=True)
        ]
        hidden_states = modules.network(texts, self.shared)
        return modules.network.logits(hidden_states, modules.head), hidden_states

    def _after(self, paths: Mapping[NetworkState, list[TokenPath]]) -> dict[NetworkState, DraftOutput]:
        return {state: _SlotOutput(state.scratch, [len(path) for path in own]) for state, own in paths.items()}


class Block:
    """One round's predictions for one sequence: one for each depth, whichever tokens come before it."""

    def __init__(self, output: NetworkOutput) -> None:
        self.output = output
        self.top_k: list[TopK] = []  # fetched from the device once, for all depths
        self.by_path: dict[TokenPath, Tensor] = {}  # what a head that reads the drafts hands on after each path
        self.shortlist: Any = None  # the tokens that such a head scores, if not all


class _SlotOutput(DraftOutput):
    def __init__(self, block: Block, depths: list[int]) -> None:
        self._block, self._depths = block, depths

    @property
    def hidden_states(self) -> Tensor:  # type: ignore[override]
        return self._block.output.hidden_states[self._depths]

    def top_k(self, count: int) -> list[TopK]:
        block = self._block
        block.top_k = block.top_k or block.output.top_k(count)
        return [block.top_k[depth] for depth in self._depths]

    def target_logits(self) -> Tensor:
        output = self._block.output
        return replace(output, logits=output.logits[self._depths]).target_logits()

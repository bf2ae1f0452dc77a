"""Block drafters with a light head that reads the drafts so far, so that each branch has scores of its own."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.device_drafts import Tensors
from ...core.fixed_layout import MaskSize
from ...core.tree import MAX_NODES, TokenPath
from ...runner.replay import ReplayBatch
from ...utils.machine import send
from ..base import DraftOutput
from ..device import DeviceSteps, Plan, Prediction, Steps
from ..device.steps import likeliest
from ..network.drafter import NetworkState
from .drafter import Block, DFlashDrafter
from .steps import DFlashSteps


class Nodes(NamedTuple):
    """Each tensor has one row for each node."""

    logits: Tensor  # of the slot after it
    slot_states: Tensor
    tokens: Tensor
    depths: Sequence[int] | int
    before: Tensor | None  # what its parent handed on; zeros or None if nothing


class Scores(NamedTuple):
    logits: Tensor
    handed_on: Tensor | None = None
    confidence: Tensor | None = None  # [nodes, 1]: a factor for their probabilities


class BranchingDrafter(DFlashDrafter):
    """The head runs once for all the nodes of a depth, in all sequences."""

    paths_per_step = MAX_NODES

    @abstractmethod
    def rescore(self, network: Any, nodes: Nodes) -> Scores: ...

    def device_steps(self, target: ReplayBatch) -> DeviceSteps | None:
        return BranchingSteps.of(self, target)

    def _after(self, paths: Mapping[NetworkState, list[TokenPath]]) -> dict[NetworkState, DraftOutput]:
        nodes = [(state, state.scratch, path) for state, own in paths.items() for path in own]
        logits = torch.stack([block.output.logits[len(path)] for _, block, path in nodes])
        slot_states = torch.stack([block.output.hidden_states[len(path)] for _, block, path in nodes])
        tokens = send([(path or state.tokens)[-1] for state, _, path in nodes], logits.device)
        before = handed_to([(block, path) for _, block, path in nodes])
        with nodes[0][0].with_kernels(self.modules) as modules:
            depths = [len(path) for _, _, path in nodes]
            scores = self.rescore(modules.network, Nodes(logits, slot_states, tokens, depths, before))
        for (_, block, path), own in zip(nodes, () if scores.handed_on is None else scores.handed_on, strict=False):
            block.by_path[path] = own
        output = self.output(scores.logits, slot_states, scores.confidence)
        return dict(zip(paths, output.split([len(own) for own in paths.values()]), strict=True))


def handed_to(nodes: Sequence[tuple[Block, TokenPath]]) -> Tensor | None:
    """See `Nodes.before`."""
    handed = [block.by_path.get(path[:-1]) if path else None for block, path in nodes]
    if (known := next((one for one in handed if one is not None), None)) is None:
        return None
    return torch.stack([torch.zeros_like(known) if one is None else one for one in handed])


class BranchingSteps(DFlashSteps):
    """Inside a CUDA graph."""

    drafter: BranchingDrafter
    width = 8

    def run(self, inputs: Tensors, plan: Plan, mask_size: MaskSize) -> Steps:
        (logits, states), tokens, before = self.draft_blocks(inputs, plan, mask_size), inputs["draft roots"], None
        for depth in range(plan.depth):
            own = (one[:, depth, None].expand(*tokens.shape, -1).flatten(0, 1) for one in (logits, states))
            slots, slot_states = own
            scores = self.drafter.rescore(
                self.network, Nodes(slots.float(), slot_states, tokens.flatten(), depth, before)
            )
            found, top, shape = scores.logits.unflatten(0, tokens.shape), None, tokens.shape
            if scores.confidence is not None and not plan.is_sampled:
                probs, places = likeliest(found[..., : plan.logit_count], plan.children)
                top = probs * scores.confidence.nan_to_num().unflatten(0, shape), places
            parents, tokens = yield Prediction(found, top)
            if scores.handed_on is not None:
                before = scores.handed_on.unflatten(0, shape).take_along_dim(parents[..., None], dim=1).flatten(0, 1)

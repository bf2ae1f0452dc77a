"""DeLS-Spec inside a CUDA graph: the local head runs once for all the nodes of a depth."""

from typing import Any

from ...core.device_drafts import Tensors
from ...core.fixed_layout import MaskSize
from ...runner.replay import ReplayBatch
from ..device import Plan, Prediction, Steps
from ..dflash.steps import DFlashSteps


class DeLSSteps(DFlashSteps):
    def __init__(self, drafter: Any, target: ReplayBatch) -> None:
        super().__init__(drafter, target)
        self._fusion, self.width = drafter.fusion, drafter.paths_per_step
        self._frozen = (self._frozen, self._fusion.on_device_of_model())

    def run(self, inputs: Tensors, plan: Plan, mask_size: MaskSize) -> Steps:
        logits, states = self.block_logits(inputs, plan, mask_size).float(), None
        parents, tokens = yield Prediction(logits[:, :1])  # the first draft is DFlash's alone
        for depth in range(1, plan.depth):
            before = None if states is None else states.take_along_dim(parents[..., None], dim=1).flatten(0, 1)
            states = self._fusion.step(tokens.flatten(), before).unflatten(0, tokens.shape)
            parents, tokens = yield Prediction(self._fusion.fuse(logits[:, depth, None], states, depth))

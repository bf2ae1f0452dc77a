"""DFlash inside a CUDA graph."""

from functools import cache

import torch
from torch import Tensor

from ...core.device_drafts import Tensors
from ...core.fixed_layout import MaskSize
from ...core.layout import WORD
from ...runner.flat_pass import PoolPass
from ..device import Plan, Prediction, Steps
from ..device.slots import plan_rows
from ..device.steps import likeliest
from ..network.steps import NetworkSteps


class DFlashSteps(NetworkSteps):
    has_layers = True
    width: int | None = None

    def scratch_slots(self, plan: Plan) -> int:
        return self.network.config.block_size

    def keys_values(self, aux_states: Tensor, following: Tensor, positions: Tensor) -> Tensor:
        return self.network.read(aux_states, positions)

    def run(self, inputs: Tensors, plan: Plan, mask_size: MaskSize) -> Steps:
        logits, _ = self.draft_blocks(inputs, plan, mask_size)
        top = None if plan.is_sampled else likeliest(logits[..., : plan.logit_count], plan.children)
        for depth in range(plan.depth):
            yield Prediction(logits[:, depth, None], top and (top[0][:, depth, None], top[1][:, depth, None]))

    def draft_blocks(self, inputs: Tensors, plan: Plan, mask_size: MaskSize) -> tuple[Tensor, Tensor]:
        """The logits, [rows, depth, draft vocabulary], and the states from which they came."""
        config, context, head = self.network.config, self.read(inputs), self.drafter.modules.head
        slots = torch.arange(config.block_size, device=context.end.device)

        @cache
        def plan_for(window: int | None) -> PoolPass:
            sees = self.network.block_mask(slots, window)
            bits = torch.stack([(part << slots[: part.shape[1]]).sum(dim=1) for part in sees.long().split(WORD, dim=1)])
            oldest = context.oldest if window is None else context.oldest.maximum(context.end - window)
            depths = slots * (not config.windows_from_anchor)
            # A layout's window counts the token itself, and DFlash's does not.
            return plan_rows((oldest, context.end), 0, depths, bits[:, None], window and window + 1, mask_size)

        def attention(layer: int, queries: Tensor, own: Tensor) -> Tensor:
            found = self.attend(layer, queries.flatten(0, 1), own.flatten(2, 3), plan_for(config.windows[layer]))
            return found.unflatten(0, queries.shape[:2])

        states = self.network.draft(context.position, inputs["draft roots"][:, 0], self.drafter.shared, attention)
        return self.network.logits(states[:, : plan.depth], head), states

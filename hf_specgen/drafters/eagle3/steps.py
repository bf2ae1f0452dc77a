"""EAGLE-3 inside a CUDA graph: one step for all the nodes of a depth, in all rows."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from ...core.device_drafts import Buffer, Prepared, Tensors
from ...core.fixed_layout import MaskSize, own_bits
from ..device import Plan, Prediction, Steps
from ..device.slots import Levels
from ..network.drafter import NetworkState
from ..network.steps import NetworkSteps


class Eagle3Steps(NetworkSteps):
    has_layers = False
    width = 10

    def scratch_slots(self, plan: Plan) -> int:
        return sum(plan.frontiers)

    def keys_values(self, aux_states: Tensor, following: Tensor, positions: Tensor) -> Tensor:
        return self.network.read(aux_states, following, positions, self.drafter.shared)[None]

    def prepare(self, states: Sequence[NetworkState], plan: Plan, buffer: Buffer) -> Prepared:
        prepared = super().prepare(states, plan, buffer)
        return prepared._replace(arrays=prepared.arrays | {"level bits": own_bits(sum(plan.frontiers))})

    def run(self, inputs: Tensors, plan: Plan, mask_size: MaskSize) -> Steps:
        """The root is paired with the newest of the target's states, so it takes the text's last slot."""
        context, head = self.read(inputs), self.drafter.modules.head
        levels = Levels(inputs["level bits"], plan.rows, mask_size)
        states, tokens = self.network.project(context.newest_aux_states)[:, None], inputs["draft roots"]
        window = self.network.config.window
        oldest = context.oldest if window is None else context.oldest.maximum(context.end - window)
        while True:
            positions = (context.position + (levels.depth - 1))[:, None].expand_as(tokens)
            attention = partial(self.attend, 0, plan=levels.plan((oldest, context.end - 1), None))
            normed, states = self.network.step(
                states.flatten(0, 1), tokens.flatten(), positions.flatten(), self.drafter.shared, attention
            )
            states = states.unflatten(0, tokens.shape)
            parents, tokens = yield Prediction(self.network.logits(normed, head).unflatten(0, tokens.shape))
            states = states.take_along_dim(parents[..., None], dim=1)
            levels.advance(parents)

"""EAGLE-3 as a tree drafter."""

from typing import Any

import torch
from torch import Tensor

from ...networks.layers import attend
from ...runner.replay import ReplayBatch
from ..device import DeviceSteps
from ..network.stepwise import Step, StepwiseDrafter
from .steps import Eagle3Steps


class Eagle3Drafter(StepwiseDrafter):
    """EAGLE-3 (arXiv 2503.01840). Lossless. On the host its tree grows best-first, not level by level."""

    method = "eagle3"

    def keys_values(self, network: Any, aux_states: Tensor, following: Tensor, positions: Tensor) -> Tensor:
        return network.read(aux_states, following, positions, self.shared)

    def device_steps(self, target: ReplayBatch) -> DeviceSteps | None:
        return Eagle3Steps.of(self, target)

    def start_states(self, network: Any, aux_states: Tensor) -> Tensor:
        return network.project(aux_states)

    def step(self, network: Any, step: Step) -> tuple[Tensor, Tensor]:
        def attention(queries: Tensor, new: Tensor) -> Tensor:
            outputs = []
            for state, part, own in zip(step.paths, queries.split(step.sizes), new.split(step.sizes, 2), strict=True):
                # The text's last token is the root, which has just run again.
                context = state.cache.keys_values[..., -(network.config.window or 0) : -1, :]
                earlier = context[..., :0, :] if state.scratch.keys_values is None else state.scratch.keys_values
                own = state.scratch.keys_values = torch.cat([earlier, own.to(earlier.dtype)], dim=2)
                outputs.append(attend(part[None], context, own[:, :, None], None, step.ancestors(state))[0])
            return torch.cat(outputs)

        return network.step(step.states, step.tokens, step.positions, self.shared, attention)

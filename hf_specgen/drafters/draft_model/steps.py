"""A draft model inside the target's CUDA graph."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ...core.device_drafts import Buffer, Prepared, Tensors
from ...core.fixed_layout import MaskSize, own_bits
from ...hf.config import position_limit
from ...runner.kv_pool import KVPool
from ...runner.replay import ReplayBatch
from ..device import DeviceSteps, Plan, Prediction, Steps
from ..device.slots import Levels, plan_rows
from .runner import REPLAY_BACKLOG

if TYPE_CHECKING:
    from .drafter import ModelState


class ModelSteps(DeviceSteps):
    """Its drafts' keys are dropped with the round. The next round's first step reads the accepted tokens again."""

    max_depth, width = REPLAY_BACKLOG - 1, 8
    _batch: ReplayBatch  # the draft model's

    def __init__(self, logit_count: int, target: ReplayBatch, frozen: Hashable) -> None:
        self.logit_count, self._device, self._frozen = logit_count, target.device, frozen

    @property
    def frozen(self) -> Hashable:
        return self._frozen

    def takes(self, state: "ModelState") -> bool:
        batch = state.runner and state.runner.batch
        # After an image, a token's position need not be its index.
        return isinstance(batch, ReplayBatch) and batch.device == self._device and not state.has_media

    def prepare(self, states: Sequence["ModelState"], plan: Plan, buffer: Buffer) -> Prepared:
        batch = states[0].runner and states[0].runner.batch
        assert isinstance(batch, ReplayBatch)
        rows, self._batch = [state.row for state in states], batch
        most = plan.depth + 1 if all(len(row.unread) <= plan.depth + 1 for row in rows) else REPLAY_BACKLOG
        room, lengths = most + sum(plan.frontiers), {row.key: batch.length(row.key) for row in rows}
        batch.reserve({key: length + room for key, length in lengths.items()})
        unread = [[lengths[row.key], len(row.unread), *row.unread, *[0] * (most - len(row.unread))] for row in rows]
        arrays = {"draft context": np.array(unread), "level bits": own_bits(max(sum(plan.frontiers), most))}
        for index, pool in enumerate(batch.pools):
            slots = {key: (pool.oldest_slot(key, own), pool.regions[key].origin + own) for key, own in lengths.items()}
            arrays[f"draft slots {index}"] = np.array([slots[row.key] for row in rows])
        frozen = (batch.frozen, *[pool.address for pool in batch.pools])
        return Prepared(frozen, arrays, max(lengths.values()) + room)

    def run(self, inputs: Tensors, plan: Plan, mask_size: MaskSize) -> Steps:
        """The first step reads the unread tokens as a chain, the last of which is the root."""
        batch, (length, count), tokens = self._batch, inputs["draft context"].T[:2], inputs["draft context"][:, 2:]
        slots: dict[KVPool, Any] = {
            pool: inputs[f"draft slots {index}"].unbind(1) for index, pool in enumerate(batch.pools)
        }
        last_position, steps = position_limit(batch.model) - 1, torch.arange(tokens.shape[1], device=tokens.device)
        chain = inputs["level bits"][:1, None, : len(steps)].cumsum(dim=2)
        plans = {pool: plan_rows(own, 0, steps, chain, pool.shape.window, mask_size) for pool, own in slots.items()}
        positions = length[:, None] + steps
        roots = torch.arange(plan.rows, device=tokens.device) * len(steps) + count - 1
        logits = batch.fixed_pass(tokens.flatten(), positions.flatten().clamp(max=last_position), plans, roots)[
            "logits"
        ]

        levels = Levels(inputs["level bits"], plan.rows, mask_size)
        contexts = {pool: (oldest, start + count - 1) for pool, (oldest, start) in slots.items()}
        while True:
            parents, tokens = yield Prediction(logits.unflatten(0, (plan.rows, -1)))
            levels.advance(parents)
            plans = {pool: levels.plan(context, pool.shape.window) for pool, context in contexts.items()}
            positions = (length + count + (levels.depth - 1)).clamp(max=last_position)[:, None].expand_as(tokens)
            logits = batch.fixed_pass(tokens.flatten(), positions.flatten(), plans)["logits"]

    def finish(self, states: Sequence["ModelState"]) -> None:
        self._batch.commit({state.row.key: range(len(state.row.unread)) for state in states})
        for state in states:
            state.row.unread = []

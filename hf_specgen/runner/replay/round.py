"""The device's part of a replayed round. Nothing here reads a tensor's value, or depends on a length."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...core.device_drafts import BITS, DEPTHS, PARENTS, TOKENS, DeviceDrafts, SampledChildren, Tensors
from ...core.device_sampling import sample, warped
from ...core.fixed_layout import FixedLayout, MaskSize
from ...core.top_k import POOL, TOP
from ..flat_pass import PoolPass
from ..graphs import Outputs
from ..kv_pool import KVPool

# From tokens, positions and each pool's plan. It gives the logits, and any hidden states that are asked for.
Forward = Callable[[Tensor, Tensor, Mapping[KVPool, PoolPass]], Tensors]


@dataclass
class DeviceRound:
    forward: Forward
    pools: Sequence[KVPool]
    mask_size: MaskSize
    drafts: DeviceDrafts | None
    noise: Tensor | None  # None if no sequence samples
    sorted_tokens: int

    def __call__(self, inputs: Tensors) -> Outputs:
        table, children, downloaded = self._trees(inputs)
        plans = {pool: self._plan(index, table, inputs) for index, pool in enumerate(self.pools)}
        kept = self.forward(table[TOKENS], inputs["positions"] + table[DEPTHS], plans)
        logits = kept["logits"]

        chosen = logits.argmax(dim=-1)
        if self.noise is not None:
            chosen = self._sample(logits, table, inputs, children).where(inputs["samples"], chosen)
        rejected = rejected_nodes(table, chosen, inputs)
        for index, pool in enumerate(self.pools):
            _, roots, slots = inputs[f"slots {index}"]  # a rejected node copies its root onto itself
            pool.copy_slots(roots.where(rejected, slots), roots.where(rejected, roots + table[DEPTHS]))

        values, tokens = logits.topk(min(POOL, logits.shape[1]))
        probs = values.softmax(dim=-1, dtype=torch.float32)[:, :TOP].nan_to_num()
        downloaded |= {"tokens": chosen, "paths": rejected, "top-k": tokens[:, :TOP], "probabilities": probs}
        return Outputs(downloaded, kept)

    def _trees(self, inputs: Tensors) -> tuple[Tensor, SampledChildren | None, Tensors]:
        table = inputs["table"]
        if self.drafts is None:
            return table, None, {}
        drafted, downloads, children, places = self.drafts.build(inputs, self.mask_size)
        # The drafter may have built larger trees than this pass can hold, or only smaller ones.
        drafted = torch.nn.functional.pad(drafted[:, inputs["drafted"]], (0, 0, 0, len(table) - len(drafted)))
        if children is not None and places is not None:
            children = children.at(places[inputs["drafted"]].masked_fill(~inputs["is drafted"], -1))
        return drafted.where(inputs["is drafted"], table), children, dict(downloads)

    def _plan(self, index: int, table: Tensor, inputs: Tensors) -> PoolPass:
        oldest, roots, slots = inputs[f"slots {index}"]
        layout = FixedLayout(
            inputs[f"spans {index}"],
            table[DEPTHS],
            table[BITS:],
            (oldest, roots),
            self.pools[index].shape.window,
            self.mask_size,
            (inputs["rows"], inputs["nodes"]),
        )
        return PoolPass(slots, layout, [])

    def _sample(self, logits: Tensor, table: Tensor, inputs: Tensors, children: SampledChildren | None) -> Tensor:
        """Nodes of one depth share their noise, since at most one of them is on the accepted path."""
        assert self.noise is not None
        probs, tokens = warped(logits, inputs["warps"], self.sorted_tokens)
        noise = self.noise[(inputs["roots"] + table[DEPTHS])[:, None], tokens]
        if children is None:
            return sample(probs, tokens, noise)
        assert self.drafts is not None
        assert self.drafts.rule is not None
        accepted, residual = self.drafts.rule(probs, tokens, children, logits.shape[1])
        return accepted.where(accepted >= 0, sample(residual, tokens, noise))


def rejected_nodes(table: Tensor, chosen: Tensor, inputs: Tensors) -> Tensor:
    """The walk, for all nodes at once: a node is rejected if it, or an ancestor, is not its parent's chosen token."""
    is_wrong = table[TOKENS] != chosen[inputs["roots"] + table[PARENTS]]
    wrong_bits = torch.zeros_like(table[BITS:]).index_add_(1, inputs["rows"], inputs["own bits"] * is_wrong)
    return (table[BITS:] & wrong_bits[:, inputs["rows"]]).any(dim=0) | inputs["stays"]

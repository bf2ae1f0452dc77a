"""The tree of the likeliest paths, built by tensor operations of fixed shapes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.device_drafts import BITS, Arrays, Buffer, DeviceTrees, Tensors
from ...core.fixed_layout import MaskSize, own_bits
from ...core.tree import Tree
from .drafts import Drafts
from .steps import Plan, likeliest


def plan_likeliest(rows: int, nodes: int, depth: int, width: int | None, logit_count: int) -> Plan:
    """With no limit on `width`, the result is exactly DDTree's. A `width` of 1 gives a chain."""
    children = 1 if width == 1 else min(nodes - 1, logit_count)
    frontiers = [1]
    while len(frontiers) < depth:
        frontiers.append(min(frontiers[-1] * children, nodes - 1, width or nodes))
    plan = Plan(rows, nodes, tuple(frontiers), children, logit_count, is_sampled=False)
    return plan._replace(nodes=most_nodes(plan, depth))


def most_nodes(plan: Plan, depth: int) -> int:
    return min(plan.nodes, 1 + sum(plan.frontiers[:depth]) * plan.children)


class LikeliestDrafts(Drafts):
    def _prepare(self, trees: Sequence[Tree], buffer: Buffer) -> tuple[Any, Arrays]:
        return None, {"draft depths": np.array(self.padded(self.depths)), "draft bits": own_bits(self.nodes)}

    def build(self, inputs: Tensors, mask_size: MaskSize) -> DeviceTrees:
        table, chances = self._grow(inputs, mask_size)
        # The sort is stable, so that a parent stays before a child that is just as likely.
        chances, order = chances.masked_fill(table[2] > inputs["draft depths"][:, None], -1).sort(
            dim=1, descending=True, stable=True
        )
        chances, order, renamed = chances[:, : self.nodes].clamp(min=0), order[:, : self.nodes], order.argsort(dim=1)
        tokens, parents, depths = table.gather(2, order.expand(BITS, -1, -1))
        parents = renamed.gather(1, parents).clamp(max=self.nodes - 1)  # only nodes that are too deep can lack theirs
        table = torch.stack([tokens, parents, depths])
        bits = _ancestor_bits(inputs["draft bits"], parents, self.plan.depth)
        return DeviceTrees(torch.cat([table, bits]).flatten(1), {"drafts": table, "draft probabilities": chances})

    def _grow(self, inputs: Tensors, mask_size: MaskSize) -> tuple[Tensor, Tensor]:
        """The tokens, parents and depths of all levels, [3, rows, nodes], and each path's probability."""
        plan, roots = self.plan, inputs["draft roots"]
        levels = [torch.stack([roots, torch.zeros_like(roots), torch.zeros_like(roots)])]
        chances = [torch.ones_like(roots, dtype=torch.float32)]
        steps = self.steps.run(inputs, plan, mask_size)
        prediction, first = next(steps), 0
        for depth, frontier in enumerate(plan.frontiers, start=1):
            probs, tokens = prediction.likeliest or likeliest(prediction.logits[..., : plan.logit_count], plan.children)
            offers = (chances[-1][:, :frontier, None] * probs).flatten(1)
            best, places = offers.topk(min(plan.nodes - 1, offers.shape[1]))
            tokens, parents = tokens.expand(-1, frontier, -1).flatten(1).gather(1, places), places // plan.children
            tokens = tokens if self.steps.tokens is None else self.steps.tokens[tokens]
            levels.append(torch.stack([tokens, parents + first, torch.full_like(tokens, depth)]))
            first += chances[-1].shape[1]
            chances.append(best)
            if depth < plan.depth:
                prediction = steps.send((parents[:, : plan.frontiers[depth]], tokens[:, : plan.frontiers[depth]]))
        return torch.cat(levels, dim=2), torch.cat(chances, dim=1)


def _ancestor_bits(own: Tensor, parents: Tensor, depth: int) -> Tensor:
    """[words, rows, nodes]. Each turn doubles the number of ancestors that a node knows."""
    bits = own[:, None].expand(-1, len(parents), -1)
    for _ in range(depth.bit_length()):
        bits = bits | bits.gather(2, parents.expand_as(bits))
        parents = parents.gather(1, parents)
    return bits

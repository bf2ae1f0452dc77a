"""Trees whose tokens are sampled on the device. The host fixes their shape first, as for `SampledDraft`."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.device_drafts import BITS, Arrays, Buffer, DeviceTrees, SampledChildren, Tensors
from ...core.device_sampling import sorted_tokens, warp_table, warped
from ...core.draft_sampling import DraftSampling
from ...core.fixed_layout import MaskSize, split_into_words, words_for
from ...core.tree import Tree
from ...runner.flat_pass import ancestor_bits
from ...utils.cuda_graphs import generator_lock
from ..acceptance import RankRates
from .drafts import Drafts
from .steps import Plan

WIDTH, MOST_DEPTH = 4, 8  # every node that gets children needs a distribution, and noise of the same size
FIRST = 1e30  # a score that puts a token before all sampled ones


def plan_sampled(rows: int, nodes: int, depth: int, branches: bool, logit_count: int) -> Plan:
    children = min(len(RankRates.PRIOR), nodes - 1, logit_count) if branches else 1
    frontiers = (1, *[min(WIDTH, children)] * (depth - 1))
    return Plan(rows, nodes, frontiers, children, logit_count, is_sampled=True)


def fitted(shape: Tree, plan: Plan) -> Tree:
    """Without the children of the nodes for which their level has no room."""
    parents: dict[int, set[int]] = defaultdict(set)
    tree, renamed = Tree.root(shape.tokens[0]), {0: 0}
    for node, parent in enumerate(shape.parents):
        if parent in renamed and len((level := parents[shape.depths[parent]]) | {parent}) <= plan.frontiers[-1]:
            level.add(parent)
            renamed[node] = tree.add(renamed[parent], 0, shape.chances[node])
    return tree


class SampledDrafts(Drafts):
    """A node that gets children has a place: its number among those of all frontiers."""

    def __init__(self, *arguments: Any, sampling: DraftSampling) -> None:
        super().__init__(*arguments)
        self.rule, self._is_greedy = sampling.device_rule, sampling.scheme == "greedy"

    def _prepare(self, trees: Sequence[Tree], buffer: Buffer) -> tuple[Any, Arrays]:
        plan, warps = self.plan, [state.request.warp for state in self.states]
        self._sorted = sorted_tokens(warps, plan.logit_count)
        shape = (plan.rows, sum(plan.frontiers), (self._sorted or plan.logit_count) + plan.children)
        self._noise = buffer("draft noise", shape, torch.float32)
        with generator_lock:
            for own, state in zip(self._noise, self.states, strict=False):
                own.exponential_(generator=state.request.generator)
        if plan.rows > len(trees):  # padding must write the same keys as the row that it repeats
            self._noise[len(trees) :] = self._noise[len(trees) - 1]
        shapes = self.padded([self._shape_arrays(tree) for tree in trees])
        arrays = {name: np.array([own[name] for own in shapes]) for name in shapes[0]}
        arrays["draft warps"] = warp_table(self.padded(warps), self._sorted)
        return (self.rule, self._is_greedy, self._sorted), arrays

    def _shape_arrays(self, shape: Tree) -> Arrays:
        plan, size = self.plan, len(shape)
        free = list(accumulate(plan.frontiers, initial=0))  # the next place of each level
        starts, places, sources = list(free), {}, [0] * size  # a source is a place and a rank, in one number
        counts, frontier = np.zeros((2, free[-1]), dtype=np.int64)
        for node, parent in enumerate(shape.parents[1:], start=1):
            if parent not in places:
                depth = shape.depths[parent]
                places[parent], free[depth] = free[depth], free[depth] + 1
                frontier[places[parent]] = sources[parent] - starts[max(depth - 1, 0)] * plan.children
            sources[node] = places[parent] * plan.children + counts[places[parent]]
            counts[places[parent]] += 1
        table = np.zeros((BITS + words_for(plan.nodes), plan.nodes), dtype=np.int64)
        table[:BITS, :size] = sources, [0, *shape.parents[1:]], shape.depths
        table[BITS:, :size] = split_into_words(ancestor_bits(shape, None), len(table) - BITS)
        return {
            "draft shape": table,
            "draft counts": counts,
            "draft frontier": frontier,
            "draft places": np.array([places.get(node, -1) for node in range(plan.nodes)]),
            "draft chances": np.array([*shape.chances, *[0.0] * (plan.nodes - size)], dtype=np.float32),
        }

    def build(self, inputs: Tensors, mask_size: MaskSize) -> DeviceTrees:
        plan, levels = self.plan, []
        frontiers, counts = (inputs[name].split(plan.frontiers, dim=1) for name in ("draft frontier", "draft counts"))
        steps = self.steps.run(inputs, plan, mask_size)
        prediction = next(steps)
        for depth, noise in enumerate(self._noise.split(plan.frontiers, dim=1), start=1):
            levels.append(self._children(prediction.logits, inputs["draft warps"], counts[depth - 1], noise))
            if depth < plan.depth:
                tokens = levels[-1].tokens.flatten(1).gather(1, frontiers[depth])
                prediction = steps.send((frontiers[depth] // plan.children, tokens))
        by_place = SampledChildren(*(torch.cat(parts, dim=1) for parts in zip(*levels, strict=True)))

        shape, places = inputs["draft shape"].transpose(0, 1), inputs["draft places"]
        tokens = torch.cat([inputs["draft roots"], by_place.tokens.flatten(1).gather(1, shape[0, :, 1:])], dim=1)
        table = torch.cat([tokens[None], shape[1:]])
        first_places = torch.arange(plan.rows, device=places.device)[:, None] * sum(plan.frontiers)
        children = SampledChildren(*(part.flatten(0, 1) for part in by_place))
        downloads = {"drafts": table[:BITS], "draft probabilities": inputs["draft chances"]}
        places = (places + first_places).masked_fill(places < 0, -1)
        return DeviceTrees(table.flatten(1), downloads, children, places.flatten())

    def _children(self, logits: Tensor, warps: Tensor, counts: Tensor, noise: Tensor) -> SampledChildren:
        """The largest of the probabilities over exponential noise are a sample without replacement."""
        most, (rows, frontier) = self.plan.children, counts.shape
        probs, candidates = warped(
            logits[..., : self.plan.logit_count], warps[:, None].expand(-1, logits.shape[1], -1), self._sorted
        )
        probs, candidates = (one.expand(rows, frontier, -1) for one in (probs.nan_to_num(), candidates))
        candidates = candidates if self.steps.tokens is None else self.steps.tokens[candidates]
        rank, counts = torch.arange(most, device=counts.device), counts[..., None]
        scores = probs / noise[..., most:]
        if self._is_greedy:  # all children but the last are the likeliest tokens
            top, is_sampled = probs.topk(most).indices, rank >= counts - 1
            scores = scores.scatter(2, top, scores.gather(2, top).where(is_sampled, FIRST * (most - rank)))
            probs = probs.scatter(2, top, probs.gather(2, top) * is_sampled)
        order = scores.topk(most).indices
        shares = probs.gather(2, order)
        masses = probs.scatter(2, order, 0).sum(dim=2, keepdim=True) + shares.flip(2).cumsum(dim=2).flip(2)
        uniforms = (-noise[..., :most]).exp()
        return SampledChildren(
            probs, candidates, candidates.gather(2, order), shares * (rank < counts), masses, uniforms
        )

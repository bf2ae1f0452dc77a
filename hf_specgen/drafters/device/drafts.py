"""One round's drafts on the device: what the likeliest and the sampled kind share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.device_drafts import Arrays, Buffer, DeviceDrafts, DeviceRule, DeviceTrees, Prepared, Tensors
from ...core.draft_budget import DraftBudget
from ...core.fixed_layout import MaskSize
from ...core.tree import Tree
from .steps import DeviceSteps, Plan


class Drafts(DeviceDrafts, ABC):
    rule: DeviceRule | None = None

    def __init__(
        self,
        steps: DeviceSteps,
        plan: Plan,
        states: Mapping[int, Any],
        budgets: Mapping[int, DraftBudget],
        refuse: Callable[[str], None],
    ) -> None:
        self.steps, self.plan, self.nodes, self.refuse = steps, plan, plan.nodes, refuse
        self.keys, self.states = list(states), list(states.values())
        self.depths = [min(plan.depth, budgets[key].depth) for key in states]
        self.sizes: list[int] = []  # of the trees that are scored
        self.chances: NDArray[np.float32] | None = None  # [rows, nodes], once the round has run

    def padded(self, by_row: Sequence[Any]) -> list[Any]:
        return [*by_row, *[by_row[-1]] * (self.plan.rows - len(by_row))]

    def prepare(self, trees: Mapping[int, Tree], buffer: Buffer) -> Prepared:
        own = [trees[key] for key in self.keys]
        self.sizes = list(map(len, own))
        frozen, arrays, slots = self.steps.prepare(self.padded(self.states), self.plan, buffer)
        arrays["draft roots"] = np.array(self.padded([[tree.tokens[0]] for tree in own]))
        more, more_arrays = self._prepare(own, buffer)
        return Prepared((self.plan, self.steps.frozen, frozen, more), arrays | more_arrays, slots)

    def finish(self, downloads: Arrays) -> dict[int, Tree]:
        self.steps.finish(self.states)
        self.chances, trees = downloads["draft probabilities"][: len(self.keys)].copy(), {}
        for row, (key, size) in enumerate(zip(self.keys, self.sizes, strict=True)):
            tokens, parents, depths = downloads["drafts"][:, row, :size].tolist()
            trees[key] = Tree(tokens, [-1, *parents[1:]], depths, self.chances[row, :size].tolist())
        return trees

    @abstractmethod
    def _prepare(self, trees: Sequence[Tree], buffer: Buffer) -> tuple[Any, Arrays]:
        """What else the graph freezes, and its further inputs."""

    @abstractmethod
    def build(self, inputs: Tensors, mask_size: MaskSize) -> DeviceTrees: ...

"""What a method implements to draft on the device: its network's steps, with fixed shapes."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.device_drafts import Buffer, Prepared, Tensors
from ...core.fixed_layout import MaskSize


class Plan(NamedTuple):
    """The shapes of one round's drafting. Trees grow level by level, as in EAGLE-2 (arXiv 2406.16858)."""

    rows: int  # padding repeats the last sequence
    nodes: int  # of each finished tree
    frontiers: tuple[int, ...]  # for each step, how many nodes of one depth get children; the first is the root
    children: int  # of each of those
    logit_count: int  # of a prediction: any further ones are for tokens that the target lacks
    is_sampled: bool

    @property
    def depth(self) -> int:
        return len(self.frontiers)


class Prediction(NamedTuple):
    logits: Tensor  # [rows, frontier, draft vocabulary]; a frontier of 1 stands for all of its nodes
    likeliest: tuple[Tensor, Tensor] | None = None  # the result of `likeliest`, if that is known already


# It yields a prediction, and is sent the next frontier: each node's place in the last one, and its token.
Steps = Generator[Prediction, tuple[Tensor, Tensor], None]


class DeviceSteps(ABC):
    """One for each engine."""

    max_depth: int
    width: int | None  # the most nodes in a step; None if further steps and nodes cost next to nothing
    logit_count: int
    tokens: Tensor | None = None  # the target's token for each logit, if the draft vocabulary is smaller

    @property
    @abstractmethod
    def frozen(self) -> Hashable:
        """Stands for the weights and settings that a graph freezes."""

    def add(self, key: int, state: Any) -> None:
        """Called for each new sequence."""
        return

    def remove(self, key: int) -> None:
        return

    def takes(self, state: Any) -> bool:
        """Whether it can draft for this sequence in this round."""
        return state.max_depth > 0

    @abstractmethod
    def prepare(self, states: Sequence[Any], plan: Plan, buffer: Buffer) -> Prepared:
        """The host's part. There is one state for each row of the plan."""

    @abstractmethod
    def run(self, inputs: Tensors, plan: Plan, mask_size: MaskSize) -> Steps:
        """The device's part. It may write only to memory that it writes again if it is run again."""

    @abstractmethod
    def finish(self, states: Sequence[Any]) -> None:
        """Note that these sequences' unread text has been read."""


def likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The probabilities and places of the largest logits. A broken drafter's are all 0."""
    return logits.softmax(dim=-1, dtype=torch.float32).nan_to_num().topk(count)

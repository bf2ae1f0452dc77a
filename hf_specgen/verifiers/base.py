"""The interface of a verifier."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..cohorts import Cohort
from ..tree import Tree


class Verdict(NamedTuple):
    path: list[int]  # accepted nodes, root first
    tokens: list[int]  # the token emitted after each of them


class Verifier(ABC):
    lossless = True

    @abstractmethod
    def verify(self, trees: Sequence[Tree], logits: Tensor, cohort: Cohort) -> list[Verdict]:
        """Emit at least one step through `cohort`, and stop as soon as it has finished.

        There is one tree for each of its rows, and `logits` is [rows, nodes, vocabulary].
        """

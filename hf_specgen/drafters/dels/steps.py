"""DeLS-Spec inside a CUDA graph."""

from typing import Any

from ...runner.replay import ReplayBatch
from ..dflash.branches import BranchingSteps


class DeLSSteps(BranchingSteps):
    def __init__(self, drafter: Any, target: ReplayBatch) -> None:
        super().__init__(drafter, target)
        self._frozen = (self._frozen, drafter.fusion.on_device_of_model())

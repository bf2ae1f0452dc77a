"""The base class of the drafters that run a whole language model, for which retrieval can draft in turn."""

from typing import Any

from ...runner import Batch
from ..acceptance import AcceptanceRates
from ..base import Drafter, Settings
from ..proposer import Proposer
from ..retrieval.drafter import LOOKED_UP
from ..retrieval.memory import RetrievalMemory
from .estimates import Reliability, StepCost
from .proposer import CascadeProposer


class CascadeDrafter(Drafter[AcceptanceRates]):
    """Its `next_logits` takes any paths whose parents come first, also several generations in one step."""

    prior: Reliability  # before anything has been learned
    _loaded_tables: RetrievalMemory | None = None  # as release 0.1's pickles lack it

    def __init__(self, model: Any, settings: Settings, tables: RetrievalMemory | None) -> None:
        self._loaded_tables, self.lacks_distribution = tables, None if tables is None else LOOKED_UP
        super().__init__(model, settings)

    @property
    def has_retrieval(self) -> bool:
        return self._loaded_tables is not None

    def loaded_memory(self) -> AcceptanceRates:
        return AcceptanceRates()

    def reset(self) -> None:
        super().reset()
        self._learned, self.step_cost = self._unlearned(), StepCost()

    @property
    def learned(self) -> tuple[Reliability, RetrievalMemory | None]:
        """What a new sequence starts from and adds to."""
        return self._learned if self.settings.remember else self._unlearned()

    def _unlearned(self) -> tuple[Reliability, RetrievalMemory | None]:
        return self.prior.copy(), None if self._loaded_tables is None else self._loaded_tables.fork()

    def proposer(self, target: Batch | None) -> Proposer:
        return CascadeProposer(self, target)

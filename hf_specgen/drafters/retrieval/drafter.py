"""The default drafter: it needs no training, no download and no model of its own."""

from typing import Any

from ...checkpoints import Contents
from ...core.protocols import DraftRequest
from ...runner import Batch
from ..base import Drafter, Settings
from ..proposer import Proposer
from .memory import RetrievalMemory
from .overlapped import OverlappedProposer
from .state import RetrievalState

DEFAULT_CAPACITY = 100_000


class RetrievalDrafter(Drafter[RetrievalMemory]):
    """Drafts from the target's recycled predictions and from earlier text. Lossless.

    It joins Token Recycling (arXiv 2408.08696) with suffix matching, as RACER and ECHO (arXiv 2609.17241) do.
    Like LogitSpec, it also guesses that a token which narrowly lost in the last pass will come next. Unlike them it has
    no fixed tree shape: all sources are mixed by learned weights, and the tree is grown best-first.
    """

    memory_kind = RetrievalMemory

    @property
    def has_retrieval(self) -> bool:
        return True

    def __init__(
        self, model: Any, settings: Settings, saved: Contents | None = None, capacity: int = DEFAULT_CAPACITY
    ) -> None:
        if type(capacity) is not int or capacity < 2:
            raise ValueError(f"`capacity` must be a whole number of table entries, at least 2, not {capacity!r}.")
        self._loaded = self.memory_kind(capacity)
        self._training = saved.training if saved else None
        if saved is not None:
            self._loaded.load(saved.tensors)
        super().__init__(model, settings)

    def loaded_memory(self) -> RetrievalMemory:
        return self._loaded.fork()

    def contents(self) -> Contents:
        return Contents("retrieval", self.memory.tensors(), training=self._training)

    def begin(self, request: DraftRequest) -> RetrievalState:
        return RetrievalState(request, self.memory)

    def proposer(self, target: Batch | None) -> Proposer:
        return (OverlappedProposer if target is not None and target.replays else Proposer)(self, target)

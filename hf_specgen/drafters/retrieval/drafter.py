"""The default drafter: it needs no training, no download and no model of its own."""

from typing import Any

from torch import Tensor

from ...checkpoints import Contents
from ...core.protocols import DraftRequest
from ...runner import Batch
from ..base import Drafter, Settings
from ..proposer import Proposer
from .memory import RetrievalMemory
from .overlapped import OverlappedProposer
from .state import RetrievalState

DEFAULT_CAPACITY = 100_000
LOOKED_UP = "`retrieval=True` adds drafts that are looked up, not drawn"
TABLES = "retrieval"  # the part of another saved drafter that holds its tables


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
        self._loaded = self.memory_kind(_checked(capacity))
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


def tables_for(
    saved: Contents | None = None, retrieval: bool = False, capacity: int | None = None
) -> RetrievalMemory | None:
    """Those of another drafter, from its options `retrieval` and `capacity`."""
    if not isinstance(retrieval, bool):
        raise ValueError(f"`retrieval` must be True or False, not {retrieval!r}.")
    if not retrieval:
        if capacity is not None:
            raise ValueError("`capacity` is the size of retrieval's tables: pass `retrieval=True`, or leave it out.")
        return None
    tables = RetrievalMemory(DEFAULT_CAPACITY if capacity is None else _checked(capacity))
    if saved is not None and (tensors := saved.under(TABLES)):
        tables.load(tensors)
    return tables


def saved_tables(tables: RetrievalMemory | None) -> dict[str, Tensor]:
    return {} if tables is None else {f"{TABLES}.{name}": one for name, one in tables.tensors().items()}


def _checked(capacity: Any) -> int:
    if type(capacity) is not int or capacity < 2:
        raise ValueError(f"`capacity` must be a whole number of table entries, at least 2, not {capacity!r}.")
    return capacity

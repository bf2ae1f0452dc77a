"""A draft model in a Ray actor, which works while the target does."""

import math
from typing import Any

from ...core.protocols import DraftRequest
from ...hf.ranks import Ranks
from ...runner import Batch
from ..acceptance import AcceptanceRates
from ..base import Drafter, Settings
from ..draft_model.vocabulary import TokenIds
from ..proposer import Proposer
from .actors import Link
from .connection import Connection
from .proposer import RemoteProposer, RemoteState
from .times import MOST_DEPTH, Times

MODES = ("auto", "parallel", "ordinary")


class RemoteDrafter(Drafter[AcceptanceRates]):
    """Lossless. Its drafts are chains. Each subclass has its own way to overlap them with verification."""

    lacks_distribution = None
    proposer_kind: type[RemoteProposer] = RemoteProposer
    drafts_ahead = True

    def __init__(
        self,
        model: Any,
        settings: Settings,
        link: Link,
        mode: str = "auto",
        timeout: float = 0.5,
        context: int | None = None,
    ) -> None:
        if not isinstance(mode, str) or mode not in MODES:
            raise ValueError(f"`mode` must be 'auto', 'parallel' or 'ordinary', not {mode!r}.")
        if type(timeout) not in (int, float) or not 0 < timeout < math.inf:
            raise ValueError(f"`timeout` must be a number of seconds above 0, not {timeout!r}.")
        if context is not None and (type(context) is not int or context < 16):
            raise ValueError(f"`context` must be a whole number of at least 16 tokens, or None, not {context!r}.")
        if model.config.is_encoder_decoder:
            raise ValueError(
                "A drafter in an actor sees only tokens, so it needs a decoder-only target: leave `parallel` out."
            )
        self.connection, self.mode, self.timeout, self.context = Connection(link), mode, timeout, context
        self._token_ids = TokenIds.of(model)
        self.vocabulary_size = self._token_ids.size
        super().__init__(model, settings)

    def reset(self) -> None:
        super().reset()
        self.times = Times()

    def loaded_memory(self) -> AcceptanceRates:
        return AcceptanceRates()

    def depth(self) -> int:
        budget = self.settings.budget
        return self.times.best_depth(self.drafts_ahead) if budget is None else min(budget - 1, MOST_DEPTH)

    def prepare(self, model: Any) -> None:
        ranks, fault = Ranks.of(model), None
        try:
            if ranks.is_first:
                self._open()
        except Exception as error:  # the other ranks must hear of it, or they would wait
            fault = error
        if (fault := ranks.agree(fault)) is not None:
            raise fault
        super().prepare(model)

    def _open(self) -> None:
        if (found := self.connection.link.open()) is not None and not self._token_ids.look_like(found):
            self.connection.link.close()
            raise ValueError("A drafter in an actor must have the target's tokenizer: choose a model of its family.")

    def release(self) -> None:
        """It also stops its actor, and any Ray that was started for it. The next call starts them again."""
        super().release()
        self.connection.link.close()

    def begin(self, request: DraftRequest) -> RemoteState:
        return RemoteState(request, self)

    def proposer(self, target: Batch | None) -> Proposer:
        if target is not None:
            try:
                self._open()
            except Exception as error:
                self.connection.pause(f"cannot be reached ({error})")
        return self.proposer_kind(self, target)

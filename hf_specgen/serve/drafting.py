"""A server that also drafts for other models, as in SPECTRE. Both kinds of work share the engine's thread."""

from collections import deque
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from time import perf_counter
from typing import Any, NamedTuple

from ..drafters.remote.messages import Answer, Ask, Key
from ..drafters.remote.worker import DraftWorker
from .local import Loader, LocalService
from .settings import Settings

MOST_WAIT = 0.25  # seconds for which a draft could be held back; beyond that, a target does better without


class _Call(NamedTuple):
    asks: Sequence[Ask]
    ended: Collection[Key]
    answer: Future[Answer]


class DraftingService(LocalService):
    """Draft work goes first, but takes at most `share` of the time while the server's own users have work too."""

    def __init__(self, load: Loader, settings: Settings, share: float) -> None:
        self._share, self._owed = share, 0.0  # the seconds that its own users get before the next draft
        self._calls: deque[_Call] = deque()
        super().__init__(load, settings)

    def _prepare(self, model: Any, tokenizer: Any, drafter: Any) -> None:
        super()._prepare(model, tokenizer, drafter)
        self.worker = DraftWorker(model, drafter.settings.kernels)

    def draft(self, asks: Sequence[Ask], ended: Collection[Key]) -> Future[Answer]:
        """Any thread may call it."""
        answer: Future[Answer] = Future()
        if self._owed > MOST_WAIT or self._choices > self._batcher.most_running:
            answer.set_result(Answer([], is_overloaded=True))
        self._calls.append(_Call([], ended, Future()) if answer.done() else _Call(asks, ended, answer))
        self._inbox.put([])  # wakes the engine's thread
        return answer

    @property
    def _is_idle(self) -> bool:
        return self._batcher.is_idle and not self._calls

    def _step(self) -> None:
        start, has_users = perf_counter(), not self._batcher.is_idle
        if self._calls and not (has_users and self._owed > 0):
            self._draft()
            self._owed = (perf_counter() - start) * (1 / self._share - 1) * has_users
        else:
            super()._step()
            self._owed = max(self._owed - (perf_counter() - start), 0.0) * (not self._batcher.is_idle)

    def _draft(self) -> None:
        """The calls of all targets share their passes, up to the first that is about a sequence again."""
        calls: list[_Call] = []
        keys: set[Key] = set()
        while self._calls and keys.isdisjoint(
            own := [*(ask.key for ask in self._calls[0].asks), *self._calls[0].ended]
        ):
            calls.append(self._calls.popleft())
            keys.update(own)
        calls = [call for call in calls if call.answer.set_running_or_notify_cancel()]
        try:
            asks, ended = [ask for call in calls for ask in call.asks], [key for call in calls for key in call.ended]
            answer = self.worker.draft(asks, ended)
        except Exception as error:
            for call in calls:
                call.answer.set_exception(error)
            return
        replies = iter(answer.replies)
        for call in calls:
            call.answer.set_result(Answer([next(replies) for _ in call.asks], answer.seconds))

"""The model's side of a server in this process: a queue in front of the one thread that runs the engine."""

import asyncio
import logging
import queue
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from ..api.batcher import Batcher, Request
from ..runner import Unsupported
from .choice import Choice
from .protocol import ApiError, ChatBody, CompletionBody, Delta
from .requests import RequestReader
from .settings import Settings

logger = logging.getLogger(__name__)
Loader = Callable[[], tuple[Any, Any, Any]]  # gives the model, its tokenizer and the drafter
_FAILED = "The model failed on this request. The server's log has the cause."


class _Job(NamedTuple):
    choice: Choice
    send: Callable[[Delta | ApiError], None]


class LocalService:
    def __init__(self, load: Loader, settings: Settings) -> None:
        """The engine's thread loads the model too: OpenMP slows down once two threads have each started a pool."""
        self._settings = settings
        self._inbox: queue.SimpleQueue[list[_Job] | None] = queue.SimpleQueue()
        self._jobs: dict[Request, _Job] = {}  # only the engine's thread uses them
        self._choices = 0  # that are waiting or running. Only the event loop uses it
        ready: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(load, ready), name="engine", daemon=True)
        self._thread.start()
        ready.result()

    def is_healthy(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    async def answer(self, body: ChatBody | CompletionBody, user: int) -> AsyncIterator[list[Delta]]:
        self._check_room(1)  # before the work of reading it
        choices = await asyncio.to_thread(self._reader.choices, body, user)
        self._check_room(len(choices))
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Delta | ApiError]()

        def send(event: Delta | ApiError) -> None:
            with suppress(RuntimeError):  # the loop has ended
                loop.call_soon_threadsafe(events.put_nowait, event)

        self._choices += (left := len(choices))
        self._inbox.put([_Job(choice, send) for choice in choices])
        try:
            yield []
            while left:
                deltas = []
                for event in [await events.get(), *(events.get_nowait() for _ in range(events.qsize()))]:
                    if isinstance(event, ApiError):
                        raise event
                    deltas.append(event)
                finished = sum(delta.finish_reason is not None for delta in deltas)
                left, self._choices = left - finished, self._choices - finished
                yield deltas
        finally:
            self._choices -= left
            for choice in choices:
                choice.request.is_cancelled = True

    def _check_room(self, count: int) -> None:
        if not self.is_healthy():
            raise ApiError(503, "The engine has stopped: restart the server.")
        most = self._batcher.most_running + self._settings.most_waiting
        if count > most:
            raise ApiError(400, f"This server takes at most {most} choices at once: ask for fewer.", "n")
        if self._choices + count > most:
            raise ApiError(
                429, f"The queue is full, with {self._choices} answers under way: try again soon.", code="queue_full"
            )

    def _run(self, load: Loader, ready: Future[None]) -> None:
        try:
            self._prepare(*load())
        except BaseException as error:
            ready.set_exception(error)
            return
        ready.set_result(None)
        try:
            with self._batcher:
                while self._take_jobs():
                    self._step()
        finally:
            for job in self._jobs.values():
                job.send(ApiError(503, "The engine has stopped."))

    @property
    def _is_idle(self) -> bool:
        return self._batcher.is_idle

    def _step(self) -> None:
        for request in self._batcher.step():
            self._report(request)

    def _prepare(self, model: Any, tokenizer: Any, drafter: Any) -> None:
        settings = self._settings
        limits: dict[str, Any] = {"most_running": settings.most_running, "cache_bytes": settings.cache_bytes}
        try:
            self._batcher = Batcher(model, drafter, users=settings.users, **limits)
        except Unsupported as obstacle:
            raise ValueError(f"This model cannot be served, since {obstacle}.") from None
        if self._batcher.longest_text < 2:
            raise ValueError("The KV cache has no room for any request: raise `--cache-memory`.")
        self._reader = RequestReader(model, tokenizer, self._batcher, settings.max_new_tokens)

    def _take_jobs(self) -> bool:
        """It sleeps while there is nothing to do. False means that the server is closing."""
        while self._is_idle or not self._inbox.empty():
            if (jobs := self._inbox.get()) is None:
                return False
            self._jobs.update((job.choice.request, job) for job in jobs)
            self._batcher.waiting.extend(job.choice.request for job in jobs)
        return True

    def _report(self, request: Request) -> None:
        choice, send = self._jobs.pop(request) if request.is_finished else self._jobs[request]
        try:
            if request.error is not None:
                raise request.error
            send(choice.take())
        except Exception:
            logger.exception("A request failed")
            request.is_cancelled = True
            send(ApiError(500, _FAILED))

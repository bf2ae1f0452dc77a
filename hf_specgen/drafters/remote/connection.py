"""Keeps a drafter's faults away from the target: after any of them, nothing is asked until a ping has come back."""

import logging
import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from itertools import count
from time import monotonic
from typing import Any

from ...utils.text import first_sentence
from .actors import Link
from .messages import Answer, Ask, Key

logger = logging.getLogger(__name__)
RETRY_SECONDS, OVERLOAD_SECONDS = 0.5, 2.0
LOST_SECONDS = 5.0  # after which a ping is taken as lost


class Connection:
    """All engines of one drafter share it."""

    def __init__(self, link: Link) -> None:
        self.link, self._name, self._numbers = link, uuid.uuid4().hex, count()
        self._lock = threading.RLock()
        self._ping: Future[Answer] | None = None
        self._next_ping: float | None = None  # None while all is well
        self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self.link,)

    def new_key(self) -> Key:
        return self._name, next(self._numbers)

    @property
    def is_up(self) -> bool:
        with self._lock:
            if self._ping is not None and self._ping.done():
                ping, self._ping, self._next_ping = self._ping, None, None
                self.answer_of(ping)
            elif self._next_ping is not None and monotonic() >= self._next_ping:
                if self._ping is not None:
                    self.pause("does not answer")
                self.link.renew()
                self._ping, self._next_ping = self.send([]), monotonic() + LOST_SECONDS
            return self._next_ping is None

    def send(self, asks: Sequence[Ask], ended: Sequence[Key] = ()) -> "Future[Answer]":
        try:
            return self.link.call(asks, ended)
        except Exception as error:
            failed: Future[Answer] = Future()
            failed.set_exception(error)
            return failed

    def end(self, key: Key) -> None:
        """The drafter is told even while it is late, since it takes calls in order."""
        self.send([], [key])

    def answer_of(self, done: "Future[Answer]") -> Answer | None:
        try:
            answer = done.result()
        except Exception as error:
            self.pause(f"has failed ({first_sentence(error)})", RETRY_SECONDS)
            return None
        if answer.is_overloaded:
            self.pause("is overloaded", OVERLOAD_SECONDS)
            return None
        return answer

    def pause(self, fault: str | None, seconds: float = 0.0) -> None:
        """Without a `fault`, the drafter is only known to be busy."""
        with self._lock:
            if self._next_ping is None:
                self._next_ping = monotonic() + seconds
            if fault is not None:
                level, self._has_warned = logging.INFO if self._has_warned else logging.WARNING, True
                logger.log(level, "The remote drafter %s. Decoding goes on without drafts until it is back.", fault)

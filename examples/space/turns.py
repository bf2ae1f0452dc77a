"""Whose comparison runs next, and which ones were stopped.

Gradio's own queue and `cancels` do not fit. A cancelled event ends with a message that has no data, which the page
shows as an error if it arrives late. Nor can a handler that is cancelled, or still queued, say that it was stopped.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from limits import MOST_WAITING, Refused

_line: list[object] = []  # the running comparison comes first
_lock = threading.Lock()


@dataclass
class Visitor:
    """The page numbers its comparisons, so that Stop works even if its request overtakes that of Compare."""

    started: int = 0
    stopped: int = 0

    def stop_up_to(self, number: int) -> None:
        with _lock:
            self.stopped = max(self.stopped, number)


@contextmanager
def place_in_line() -> Iterator[Callable[[], int]]:
    """Gives a function that counts the comparisons ahead."""
    ticket = object()
    with _lock:
        if len(_line) > MOST_WAITING:
            raise Refused(f"{MOST_WAITING} comparisons are already waiting: try again in a minute.")
        _line.append(ticket)
    try:
        yield lambda: _line.index(ticket)
    finally:
        _line.remove(ticket)

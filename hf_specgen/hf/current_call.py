"""Tells one `generate` call from the next, which Transformers does not do for a logits processor."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

current_call: ContextVar[object | None] = ContextVar("current_call", default=None)


@contextmanager
def in_call() -> Iterator[None]:
    """An inner call, such as a draft model's, is a part of the outer one."""
    before = current_call.set(current_call.get() or object())
    try:
        yield
    finally:
        current_call.reset(before)

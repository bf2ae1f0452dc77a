"""Tells one `generate` call from the next, which Transformers does not do for a logits processor."""

from contextlib import AbstractContextManager
from contextvars import ContextVar

from ..utils.context import set_to

current_call: ContextVar[object | None] = ContextVar("current_call", default=None)


def in_call() -> AbstractContextManager[None]:
    """An inner call, such as a draft model's, is a part of the outer one."""
    return set_to(current_call, current_call.get() or object())

"""The faster operators that a kind of hardware offers to a view of a model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from .layout import Layout


class Operators:
    """Use them inside `running()`. Wherever a method returns None, the model's own operator runs."""

    def forward_for(self, module: Any) -> Callable[..., Any] | None:
        """A faster `forward` for this module."""
        return None

    def attention_name(self, config: Any) -> str | None:
        """Our entry in Transformers' attention interface, for attention with a mask."""
        return None

    def flat_attention(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float, softcap: float | None
    ) -> Tensor | None:
        """Takes [1, heads, queries or slots, size], and gives [1, queries, heads, size]."""
        return None

    def usable(self) -> bool:
        """Called before each request, since the weights and the process may have changed."""
        return True

    def running(self, batch_invariant: bool = False) -> AbstractContextManager[None]:
        """With `batch_invariant`, a token's result does not depend on how many tokens share its pass."""
        return nullcontext()

    def release(self) -> None:
        """Free any memory that is held only for speed."""

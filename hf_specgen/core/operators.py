"""The faster operators that a kind of hardware offers to a view of a model."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor

from .layout import Layout


class Rotation(NamedTuple):
    """The arguments of a model's `apply_rotary_pos_emb`."""

    query: Tensor
    key: Tensor
    cos: Tensor
    sin: Tensor


class Operators:
    """Use them inside `running()`. Wherever a method returns None, the model's own operator runs."""

    fuses_rotation = False  # whether `can_rotate` is worth asking

    def forward_for(self, module: Any) -> Callable[..., Any] | None:
        """A faster `forward` for this module."""
        return None

    def forward_over(self, module: Any, children: Mapping[str, Any]) -> Callable[..., Any] | None:
        """A faster `forward` for this module, which calls these copies of its children."""
        return None

    def can_rotate(self, stock: Callable[..., Any], rotation: Rotation) -> bool:
        """Whether `rotate_and_store` computes what this function of the model does."""
        return False

    def rotate_and_store(
        self, rotation: Rotation, value: Tensor, query: Tensor, pool: tuple[Tensor, Tensor], slots: Tensor
    ) -> None:
        """Writes the rotated queries to `query`, and the rotated keys and `value` to these slots of the pool."""
        raise NotImplementedError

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

"""Keeps the keys and values of all that precedes a block, as in Fast-dLLM (arXiv 2505.22618).

They were computed while the block was all masks, and a bidirectional model would revise them. So this is approximate.
"""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..utils.context import set_to

CACHED_ATTENTION = "hf_specgen_diffusion"
_current: ContextVar["PrefixCache"] = ContextVar("prefix_cache")


class PrefixCache:
    """Its first pass reads one whole text. Later passes read only what follows the first `length` tokens."""

    def __init__(self, length: int) -> None:
        self.length, self._layer = length, 0
        self._layers: list[tuple[Tensor, Tensor, Tensor | None]] = []  # in the order of their calls

    @property
    def skipped(self) -> int:
        """The tokens that the next pass leaves out."""
        return self.length if self._layers else 0

    def in_use(self) -> AbstractContextManager[None]:
        self._layer = 0
        return set_to(_current, self)

    def update(self, key: Tensor, value: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        self._layer += 1
        if self._layer > len(self._layers):
            # The mask is kept too: for the shorter text, the model would make one that leaves out the prefix.
            later = None if mask is None else mask[..., self.length :, :]
            self._layers.append((key[:, :, : self.length].clone(), value[:, :, : self.length].clone(), later))
            return key, value, mask
        old_key, old_value, later = self._layers[self._layer - 1]
        key, value = (
            torch.cat([old.expand(len(new), -1, -1, -1), new], dim=2)
            for old, new in ((old_key, key), (old_value, value))
        )
        return key, value, later


def _attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, *_current.get().update(key, value, attention_mask), **options)


AttentionInterface.register(CACHED_ATTENTION, _attend)

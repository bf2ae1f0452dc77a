"""Makes a token's result in bitsandbytes' 8-bit layers independent of the other tokens in its pass.

LLM.int8() multiplies a whole column of the input in full precision if any token has an outlier there, so a draft
would change the logits of the text before it. Here each token has only its own outliers, as in plain decoding.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ..utils.context import set_to

_apart = ContextVar("tokens_apart", default=False)


def tokens_apart(apart: bool) -> AbstractContextManager[None]:
    """Not for prompts, whose tokens share their outliers in plain decoding too."""
    return set_to(_apart, apart)


def int8_forward(module: Any) -> Callable[[Tensor], Tensor] | None:
    if type(module).__name__ != "Linear8bitLt" or getattr(getattr(module, "_hf_hook", None), "offload", False):
        return None
    from bitsandbytes.functional import int8_vectorwise_quant

    def forward(x: Tensor) -> Tensor:
        state, rows = module.state, x.reshape(-1, x.shape[-1])
        if not _apart.get() or len(rows) == 1 or not state.threshold or state.CB is None or module.training:
            return module.forward(x)
        rows = rows.to(state.CB.device)
        outliers = rows.half().abs() >= state.threshold
        levels, scales, _ = int8_vectorwise_quant(rows.half().masked_fill(outliers, 0))
        columns, bias = outliers.any(dim=0).nonzero()[:, 0], None if module.bias is None else module.bias.to(x.dtype)
        operands = rows * outliers, levels, state.CB, scales, state.SCB, columns, bias
        return torch.ops.bitsandbytes.int8_mixed_scaled_mm(*operands)[0].reshape(*x.shape[:-1], -1)

    return forward

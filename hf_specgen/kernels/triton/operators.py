"""Tree attention as an entry of Transformers' attention interface, with its check on first use."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AttentionInterface

from ...core.operators import Operators
from ...utils.machine import send
from . import attention
from .layout import pack_layout
from .sample import Heads, Sample, race

logger = logging.getLogger(__name__)
_LAYOUT = "hf_specgen_layout"  # rides on the mask, the one input that every model hands to its attention
# Contexts, nodes and window: few queries and many, each with the context split and whole.
CHECKED = (((700, 37), 40, 300), ((700,), 1, None), ((9,), 40, None), ((9,), 1, None))
RACED_CONTEXTS, RACED_NODES = (1024, 8192), 16
_sdpa = AttentionInterface()["sdpa"]


class TritonOperators(Operators):
    def __init__(self) -> None:
        AttentionInterface.register("hf_specgen_triton", partial(_attend, stock=_sdpa))
        AttentionInterface.register("hf_specgen_triton_capped", partial(_attend, stock=_eager))

    def attention_name(self, config: Any) -> str | None:
        if config._attn_implementation == "sdpa":
            return "hf_specgen_triton"
        # SDPA cannot cap scores, so models that do are loaded with eager attention.
        capped = config._attn_implementation == "eager" and getattr(config, "attn_logit_softcapping", None)
        return "hf_specgen_triton_capped" if capped else None

    def describe(self, mask: Tensor, visible: NDArray[np.bool_], starts: Sequence[int]) -> None:
        if (layout := pack_layout(visible, starts)) is not None:
            setattr(mask, _LAYOUT, send(layout, mask.device))


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *, stock: Any, **options: Any
) -> tuple[Tensor, Any]:
    layout, softcap = getattr(attention_mask, _LAYOUT, None), options.get("softcap")
    if (
        layout is not None
        and not options.get("dropout")
        and (softcap is None or stock is _eager)  # SDPA ignores a cap
        and all(options.get(name) is None for name in ("position_bias", "s_aux"))
        and attention.fits(query, key, value, attention_mask, layout)
        and is_trusted(Heads(query.device, query.dtype, query.shape[1], key.shape[1], query.shape[3], softcap))
    ):
        scale = options.get("scaling")
        scale = query.shape[3] ** -0.5 if scale is None else scale
        return attention.attention(query, key, value, layout, scale, softcap), None
    return stock(module, query, key, value, attention_mask, **options)


def _eager(module: nn.Module, *arguments: Any, **options: Any) -> tuple[Tensor, Any]:
    """Each model file has its own."""
    return sys.modules[type(module).forward.__module__].eager_attention_forward(module, *arguments, **options)


@cache
def is_trusted(kind: Heads) -> bool:
    try:
        objection = _objection(kind)
    except Exception as error:  # no C compiler for the launcher, too little shared memory, an old driver, ...
        objection = f"it failed ({error})"
    if objection:
        logger.warning("The Triton attention kernel steps aside for the model's own, since %s.", objection)
    return objection is None


def _objection(kind: Heads) -> str | None:
    for case in CHECKED:
        sample = Sample.of(kind, *case)
        exact = replace(sample, query=sample.query.float(), key=sample.key.float(), value=sample.value.float()).stock()
        error = (sample.ours() - exact).abs().max().item()
        if not error <= max(8 * torch.finfo(kind.dtype).eps, 1e-3):
            return f"its results differ by up to {error:.2g}"
    samples = (Sample.of(kind, [context], RACED_NODES) for context in RACED_CONTEXTS)
    races = [race({"ours": sample.ours, "stock": sample.stock}, kind.device) for sample in samples]
    ratio = sum(seconds["ours"] for seconds in races) / sum(seconds["stock"] for seconds in races)
    return f"it takes {ratio:.2f} times as long" if ratio > 1 else None

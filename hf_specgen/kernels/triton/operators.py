"""Offers the Triton kernel for flat passes, after checking it on first use."""

import logging
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ...core.layout import Layout
from ...core.operators import Operators
from ..samples import Heads, Sample, time_in_turns
from . import attention

logger = logging.getLogger(__name__)
# Contexts, nodes and window: few queries and many, each with the context split and whole.
CHECKED = (((700, 37), 40, 300), ((700,), 1, None), ((9,), 40, None), ((9,), 1, None))
TIMED_CONTEXTS, TIMED_NODES = (1024, 8192), 16


class TritonOperators(Operators):
    def flat_attention(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float, softcap: float | None
    ) -> Tensor | None:
        kind = Heads(query.device, query.dtype, query.shape[1], key.shape[1], query.shape[3], softcap)
        if not (attention.fits(query, key, value, layout) and passes_check(kind)):
            return None
        return attention.attention(query, key, value, layout, scale, softcap)


@cache
def passes_check(kind: Heads) -> bool:
    try:
        objection = _objection(kind)
    except Exception as error:  # no C compiler for the launcher, too little shared memory, an old driver, ...
        objection = f"it failed ({error})"
    if objection:
        logger.warning("The model's own attention runs instead of our Triton kernel, since %s.", objection)
    return objection is None


def _objection(kind: Heads) -> str | None:
    for case in CHECKED:
        sample = Sample.of(kind, *case)
        exact = replace(sample, query=sample.query.float(), key=sample.key.float(), value=sample.value.float()).stock()
        error = (sample.triton() - exact).abs().max().item()
        if not error <= max(8 * torch.finfo(kind.dtype).eps, 1e-3):
            return f"its results differ by up to {error:.2g}"
    samples = (Sample.of(kind, [context], TIMED_NODES) for context in TIMED_CONTEXTS)
    timings = [time_in_turns({"ours": sample.triton, "stock": sample.stock}, kind.device) for sample in samples]
    ratio = sum(seconds["ours"] for seconds in timings) / sum(seconds["stock"] for seconds in timings)
    return f"it takes {ratio:.2f} times as long" if ratio > 1 else None

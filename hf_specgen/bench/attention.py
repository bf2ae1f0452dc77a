"""Tree attention on made-up inputs: ours against SDPA with a mask, and FlexAttention."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import reference
from ..kernels.samples import Heads, Sample
from ..kernels.timing import time_in_turns

logger = logging.getLogger(__name__)
OURS, SDPA, FLEX = KERNELS = ("Triton", "SDPA", "FlexAttention")


class Result(NamedTuple):
    seconds: dict[str, float]  # of the kernels that ran
    errors: dict[str, float]  # the largest difference from float64


def compare(kind: Heads, batch: int, context: int, nodes: int, turns: int) -> Result:
    """Rows are unequal, down to half of `context`."""
    sample = Sample.of(kind, [context - row * context // (2 * batch) for row in range(batch)], nodes)
    kernels: dict[str, Callable[[], Tensor]] = {OURS: sample.triton, SDPA: sample.stock}
    try:
        kernels[FLEX] = _flex(sample)
    except Exception as error:  # it needs a compiler, and takes only some head sizes
        logger.warning("Leaving out %s: %s", FLEX, str(error).strip().partition("\n")[0])
    exact = reference.attention(sample.query, sample.key, sample.value, sample.mask, sample.scale)
    errors = {name: (run() - exact).abs().max().item() for name, run in kernels.items()}
    return Result(time_in_turns(kernels, kind.device, turns, calls=20 if kind.device.type == "cuda" else 1), errors)


def _flex(sample: Sample) -> Callable[[], Tensor]:
    """Like our layout, its block mask is made once for all layers, so that is not timed."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    rows, _, nodes, columns = sample.mask.shape
    padded = torch.nn.functional.pad(sample.mask[:, 0], (0, -columns % 128, 0, -nodes % 128))

    def visible(row: Tensor, _head: Tensor, node: Tensor, column: Tensor) -> Tensor:
        return padded[row, node, column]

    blocks = create_block_mask(visible, rows, None, nodes, columns, device=padded.device)
    torch.compiler.reset()  # or it would give up on compiling after a few shapes
    # Uncompiled it is only a reference, which is all that a test on a CPU needs.
    attend: Any = torch.compile(flex_attention, dynamic=False) if padded.is_cuda else flex_attention

    def run() -> Tensor:
        return attend(sample.query, sample.key, sample.value, block_mask=blocks, enable_gqa=True).transpose(1, 2)

    run()
    return run

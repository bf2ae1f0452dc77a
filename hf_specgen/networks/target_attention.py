"""Attention of blocks of slots over the target's own keys and values, which are only read."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .layers import Attention, Rotation, attend


class Context(NamedTuple):
    """What the blocks of one text attend to."""

    blocks: int
    keys_values: Callable[[int], Sequence[Tensor]]  # of one of the target's layers, each [heads, tokens, size]
    sees: Tensor | None = None  # [blocks, last tokens]; every block sees the tokens before those


def attend_to_target(
    attention: Attention,
    normed: Tensor,  # [blocks of all texts, slots, width]
    rotation: Rotation,
    contexts: Sequence[Context],
    layer: int,
    window: int | None = None,  # the most tokens of the context
    sees_own: Tensor | None = None,
) -> Tensor:
    counts, outputs = [context.blocks for context in contexts], []
    queries, own = attention.queries(normed, rotation), attention.keys_values(normed, rotation)
    # Most CPUs multiply 16-bit numbers slowly.
    dtype = torch.float32 if normed.is_cpu and not torch.is_autocast_enabled("cpu") else normed.dtype
    for context, part, new in zip(contexts, queries.split(counts), own.split(counts, dim=2), strict=True):
        held = [states[:, -(window or 0) :].to(normed.device, dtype) for states in context.keys_values(layer)]
        if (sees := context.sees) is not None:
            sees = torch.nn.functional.pad(sees, (held[0].shape[1] - sees.shape[1], 0), value=True)[:, None]
        outputs.append(attend(part, held, new, sees, sees_own))
    return attention.o_proj(torch.cat(outputs) if len(outputs) > 1 else outputs[0])

"""Launches tree attention."""

from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from . import programs

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
SIZES = range(64, 257)
MOST_SHARES = 32
LEAST_SHARE = 128  # keys: below this, a share costs more to merge than it saves
PROGRAMS_PER_PROCESSOR = 2


def fits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, layout: Tensor) -> bool:
    """The kernel trusts its addresses, so everything about them is checked here."""
    return (
        query.ndim == key.ndim == 4
        and query.dtype in DTYPES
        and query.dtype == key.dtype == value.dtype
        and query.device == key.device == value.device == layout.device
        and (key.shape, key.stride()) == (value.shape, value.stride())
        and query.shape[3] == key.shape[3]
        and query.shape[3] in SIZES
        and query.shape[1] % key.shape[1] == 0
        and query.stride(3) == key.stride(3) == 1
        and len(query) == len(key)
        and mask.shape == (len(query), 1, query.shape[2], key.shape[2])
    )


def constants(dtype: torch.dtype, key_heads: int, group: int, size: int, queries: int) -> dict[str, int]:
    """Blocks stay within the 99 KiB of shared memory of the smallest devices since Ampere."""
    padded_size = 1 << (size - 1).bit_length()
    head_bytes = padded_size * dtype.itemsize
    return {
        "key_heads": key_heads,
        "group": group,
        "size": size,
        "padded_size": padded_size,
        "query_block": 16 if queries * group <= 32 or head_bytes > 256 or dtype == torch.float32 else 64,
        "key_block": max(16, min(64, 16384 // head_bytes)),
    }


LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 2}


def attention(
    query: Tensor, key: Tensor, value: Tensor, layout: Tensor, scale: float, softcap: float | None = None
) -> Tensor:
    """Takes [batch, heads, tokens, size] that pass `fits`, and gives [batch, tokens, heads, size]."""
    (batch, heads, queries, size), (_, key_heads, columns, _) = query.shape, key.shape
    fixed = constants(query.dtype, key_heads, heads // key_heads, size, queries)
    blocks = -(-queries * fixed["group"] // fixed["query_block"])
    wanted = -(-_programs_to_fill(query.device) // (batch * key_heads * blocks))
    shares = max(1, min(wanted, columns // LEAST_SHARE, MOST_SHARES))
    result = query.new_empty((batch, queries, heads, size))
    partial = query.new_empty((batch, queries, heads, shares, size + 1), dtype=torch.float32) if shares > 1 else result
    on_device: Any = torch.cuda.device(query.device) if query.is_cuda else nullcontext()
    with on_device:
        programs.attend[batch * key_heads, blocks, shares](
            *(query, key, value, layout, result, partial),
            *query.stride()[:3],
            *key.stride()[:3],
            *(queries, columns, layout.shape[2] - 2, shares, float(scale), float(softcap or 0)),
            **fixed,
            capped=bool(softcap),
            shared=shares > 1,
            **LAUNCH_OPTIONS,
        )
        if shares > 1:
            programs.merge[(batch * queries * heads,)](partial, result, shares, size, fixed["padded_size"], MOST_SHARES)
    return result


@cache
def _programs_to_fill(device: torch.device) -> int:
    processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8
    return PROGRAMS_PER_PROCESSOR * processors

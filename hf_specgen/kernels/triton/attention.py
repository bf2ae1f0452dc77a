"""Launches tree attention."""

from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...core.layout import Layout
from . import programs

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
SIZES = range(64, 257)
MOST_SPLITS = 32
LEAST_SPLIT = 128  # keys: below this, a split costs more to merge than it saves
PROGRAMS_PER_PROCESSOR = 2


def fits(query: Tensor, key: Tensor, value: Tensor, layout: Layout) -> bool:
    """The kernel does not check its addresses, so everything about the tensors is checked here."""
    return (
        query.ndim == key.ndim == 4
        and query.dtype in DTYPES
        and query.dtype == key.dtype == value.dtype
        and query.device == key.device == value.device == layout.entries.device
        and (key.shape, key.stride()) == (value.shape, value.stride())
        and query.shape[3] == key.shape[3]
        and query.shape[3] in SIZES
        and query.shape[1] % key.shape[1] == 0
        and query.stride(3) == key.stride(3) == 1
        and len(query) == len(key) == 1
        and query.shape[2] == len(layout.entries)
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
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float, softcap: float | None = None
) -> Tensor:
    """Takes [1, heads, queries or slots, size] that pass `fits`, and gives [1, queries, heads, size]."""
    (_, heads, queries, size), key_heads, sequences = query.shape, key.shape[1], len(layout.span_table)
    (most_queries, most_slots), group = layout.launch_sizes, heads // key_heads
    fixed = constants(query.dtype, key_heads, group, size, queries // sequences)
    blocks, all_blocks = (-(-count * group // fixed["query_block"]) for count in (most_queries, queries))
    wanted = -(-_programs_to_fill(query.device) // (key_heads * max(sequences, all_blocks)))
    splits = max(1, min(wanted, most_slots // LEAST_SPLIT, MOST_SPLITS))
    result = query.new_empty((1, queries, heads, size))
    partial = query.new_empty((queries, heads, splits, size + 1), dtype=torch.float32) if splits > 1 else result
    with on_device_of(query):
        programs.attend[sequences * key_heads, blocks, splits](
            *(query, key, value, layout.entries, layout.span_table, result, partial),
            *query.stride()[1:3],
            *key.stride()[1:3],
            *(layout.entries.shape[1] - 2, splits, float(scale), float(softcap or 0)),
            **fixed,
            capped=bool(softcap),
            is_split=splits > 1,
            **LAUNCH_OPTIONS,
        )
        if splits > 1:
            programs.merge[(queries * heads,)](partial, result, splits, size, fixed["padded_size"], MOST_SPLITS)
    return result


def on_device_of(tensor: Tensor) -> Any:
    """Triton launches on the current device."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


@cache
def _programs_to_fill(device: torch.device) -> int:
    processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8
    return PROGRAMS_PER_PROCESSOR * processors

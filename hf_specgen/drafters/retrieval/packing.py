"""Tables as arrays: one row for each entry, padded with zeros. A token is stored as its id plus one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...core.top_k import TopK
from .tables import NGram

PARTS = ("contexts", "tokens", "probabilities")


def pack(name: str, entries: Mapping[NGram, TopK]) -> dict[str, Tensor]:
    return {
        f"{name}.contexts": _packed_tokens(list(entries)),
        f"{name}.tokens": _packed_tokens([tokens for tokens, _ in entries.values()]),
        f"{name}.probabilities": torch.from_numpy(_padded([shares for _, shares in entries.values()], 0, np.float16)),
    }


def unpack(name: str, tensors: Mapping[str, Tensor]) -> dict[NGram, TopK]:
    rows = zip(*(tensors[f"{name}.{part}"].tolist() for part in PARTS), strict=True)
    return {unpadded(context): unpadded_top_k(tokens, shares) for context, tokens, shares in rows}


def unpadded(tokens: list[int]) -> tuple[int, ...]:
    return tuple([token - 1 for token in tokens if token])


def unpadded_top_k(tokens: list[int], probabilities: list[float]) -> TopK:
    real = unpadded(tokens)
    return real, tuple(probabilities[: len(real)])


def _packed_tokens(rows: Sequence[tuple[int, ...]]) -> Tensor:
    shifted = _padded(rows, -1, np.int32) + 1
    fits = shifted.min(initial=0) >= 0 and shifted.max(initial=0) < 2**16
    return torch.from_numpy(shifted.astype(np.uint16) if fits else shifted)


def _padded(rows: Sequence[tuple[Any, ...]], filler: int, dtype: Any) -> NDArray[Any]:
    width = max(map(len, rows), default=0)
    filled = [row + (filler,) * (width - len(row)) for row in rows]
    return np.array(filled, dtype=dtype).reshape(len(rows), width)

"""The table that training fills. Calls only read it, so its entries are never evicted and all requests share it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...core.top_k import TopK
from .packing import PARTS, pack, unpadded, unpadded_top_k
from .tables import NGram

NAME = "warmed"


class WarmedTable:
    def __init__(self, tensors: Mapping[str, Tensor] | None = None) -> None:
        source = tensors or pack(NAME, {})
        # Arrays take a quarter of the memory of tuples and, unlike tensors, can be pickled as uint16.
        self._arrays = [source[f"{NAME}.{part}"].numpy() for part in PARTS]
        contexts, self._tokens, self._probabilities = self._arrays
        self._rows = {unpadded(context): row for row, context in enumerate(contexts.tolist())}
        self._longest = contexts.shape[1]

    @classmethod
    def of(cls, entries: Mapping[NGram, TopK]) -> "WarmedTable":
        return cls(pack(NAME, entries))

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {f"{NAME}.{part}": torch.from_numpy(array) for part, array in zip(PARTS, self._arrays, strict=True)}

    def __len__(self) -> int:
        return len(self._rows)

    def longest_match(self, context: NGram) -> tuple[int, TopK]:
        for length in range(min(self._longest, len(context)), 0, -1):
            if (row := self._rows.get(context[-length:])) is not None:
                return length, unpadded_top_k(self._tokens[row].tolist(), self._probabilities[row].tolist())
        return 0, ((), ())

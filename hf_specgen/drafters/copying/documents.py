"""The texts that a user has given a drafter to copy from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...core.suffix_array import SuffixArray, joined

MOST_TOKENS = 20_000_000  # indexing them takes about 60 bytes each, for a moment
GROWTH = 8
TOKENS = "documents.tokens"  # its name in saved files


@dataclass(frozen=True)
class Documents:
    """It never changes, so a running call keeps the documents with which it began.

    Each index is over `GROWTH` times as large as the next. So there are few to search, and adding a small document
    seldom sorts the large ones again.
    """

    indexes: tuple[SuffixArray, ...] = ()

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Documents":
        return cls((SuffixArray(tensors[TOKENS].numpy()),) if TOKENS in tensors else ())

    def __len__(self) -> int:
        return sum(map(len, self.indexes))

    def plus(self, texts: Sequence[NDArray[Any]]) -> "Documents":
        if not (count := sum(map(len, texts))):
            return self
        if (total := len(self) + count) > MOST_TOKENS:
            raise ValueError(
                f"A drafter holds at most {MOST_TOKENS:,} tokens of documents, and these would make {total:,}: "
                "add fewer, or call `reset()` first."
            )
        kept, parts = list(self.indexes), [joined(texts)]
        while kept and len(kept[-1]) <= GROWTH * count:
            count += len(kept[-1])
            parts.insert(0, kept.pop().array[:-1])
        return Documents((*kept, SuffixArray(np.concatenate(parts))))

    def tensors(self) -> dict[str, Tensor]:
        """Only the tokens, so that the saved format does not depend on the index."""
        arrays = [index.array for index in self.indexes]
        return {TOKENS: torch.from_numpy(np.concatenate(arrays))} if arrays else {}

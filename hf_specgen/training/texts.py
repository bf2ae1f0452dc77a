"""Training texts as token ids, packed at four bytes a token."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .shards import Shard


@dataclass(frozen=True)
class Text:
    tokens: list[int]
    prompt_length: int  # equal to len(tokens) if the text has no answer yet

    @property
    def first_learned(self) -> int:
        """The first position whose prediction is learned. Prompts are left out, since they are never drafted."""
        return max(min(self.prompt_length, len(self.tokens) - 2), 1)


class Texts(Sequence[Text]):
    def __init__(self, tokens: Tensor, spans: Tensor) -> None:
        """Each row of `spans` holds a text's start in `tokens`, its length, and the length of its prompt."""
        self.tokens, self.spans = tokens, spans

    @classmethod
    def of(cls, texts: Iterable[Text]) -> "Texts":
        tokens, spans = array("i"), array("q")
        for text in texts:
            spans.extend([len(tokens), len(text.tokens), text.prompt_length])
            tokens.extend(text.tokens)
        return cls(torch.from_numpy(np.asarray(tokens)), torch.from_numpy(np.asarray(spans)).view(-1, 3))

    @classmethod
    def from_shard(cls, shard: Shard) -> "Texts":
        lengths = shard["lengths"][:, :1]
        return cls(shard["tokens"], torch.cat([lengths.cumsum(dim=0) - lengths, shard["lengths"]], dim=1))

    def shard(self) -> Shard:
        packed = Texts.of(self)
        return {"tokens": packed.tokens, "lengths": packed.spans[:, 1:].contiguous()}

    def select(self, rows: Any) -> "Texts":
        return Texts(self.tokens, self.spans[rows])

    @property
    def token_count(self) -> int:
        return int(self.spans[:, 1].sum())

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.select(index)
        start, length, prompt_length = self.spans[index].tolist()
        return Text(self.tokens[start : start + length].tolist(), prompt_length)

"""All that a retrieval drafter knows, and its saved form."""

import copy
import json
from collections.abc import Mapping

import torch
from torch import Tensor

from ...core.top_k import TOP
from ...utils.pickles import restore_attributes
from .packing import pack, unpack
from .tables import ContextTable, FrequentTokens
from .warmed import WarmedTable
from .weights import MixtureWeights

PREDICTION_LENGTHS = (1, 2, 3)
SUFFIX_LENGTHS = (1, 2, 3, 4, 6, 10)
LONGEST = max(SUFFIX_LENGTHS)
MIXTURE_WEIGHTS = "trust.json"  # its name in saved files


class RetrievalMemory:
    tables: tuple[str, ...] = ("predictions", "continuations")

    __setstate__ = restore_attributes

    def __init__(self, capacity: int) -> None:
        self.predictions = ContextTable(PREDICTION_LENGTHS, keep=TOP, rate=0.5, capacity=capacity)
        self.continuations = ContextTable(SUFFIX_LENGTHS, keep=4, rate=0.4, capacity=capacity)
        self.warmed = WarmedTable()
        self.frequent = FrequentTokens(keep=TOP)
        self.weights = MixtureWeights()

    def fork(self) -> "RetrievalMemory":
        twin = copy.copy(self)
        for name in self.tables:
            setattr(twin, name, getattr(self, name).fork())
        twin.frequent, twin.weights = copy.copy(self.frequent), MixtureWeights()
        twin.frequent.counts, twin.weights.tallies = self.frequent.counts.copy(), dict(self.weights.tallies)
        return twin

    def tensors(self) -> dict[str, Tensor]:
        tallies = [[*key, *counts] for key, counts in dict(self.weights.tallies).items()]
        tensors = {
            **pack("early", {}),  # every file of version 1 has this table, even if its drafter has not
            **self.warmed.tensors,
            "frequent": torch.tensor(list(dict(self.frequent.counts).items()), dtype=torch.int64).reshape(-1, 2),
            MIXTURE_WEIGHTS: torch.tensor(list(json.dumps(tallies).encode()), dtype=torch.uint8),
        }
        for name in self.tables:
            tensors.update(pack(name, getattr(self, name).entries()))
        return tensors

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for name in self.tables:
            getattr(self, name).fill(unpack(name, tensors))
        self.warmed = WarmedTable(tensors)
        self.frequent.add(dict(tensors["frequent"].tolist()))
        tallies = json.loads(bytes(tensors[MIXTURE_WEIGHTS].tolist()))
        self.weights.tallies = {(tuple(bucket), name): (hits, attempts) for bucket, name, hits, attempts in tallies}

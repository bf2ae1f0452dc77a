"""All that a retrieval drafter knows, and its saved form."""

import copy
import json
from collections.abc import Mapping

import torch
from torch import Tensor

from ...core.top_k import TOP
from .packing import pack, unpack
from .tables import ContextTable, FrequentTokens
from .warmed import WarmedTable
from .weights import MixtureWeights

PREDICTION_LENGTHS = (1, 2, 3)
SUFFIX_LENGTHS = (1, 2, 3, 4, 6, 10)
LONGEST = max(SUFFIX_LENGTHS)
MIXTURE_WEIGHTS = "trust.json"
_TABLES = ("predictions", "continuations", "early")


class RetrievalMemory:
    def __init__(self, capacity: int) -> None:
        self.predictions = ContextTable(PREDICTION_LENGTHS, keep=TOP, rate=0.5, capacity=capacity)
        self.continuations = ContextTable(SUFFIX_LENGTHS, keep=4, rate=0.4, capacity=capacity)
        # Only ECHO fills this one. It is apart so that poor early layers cannot spoil the target's predictions.
        self.early = ContextTable(PREDICTION_LENGTHS[:2], keep=TOP, rate=0.5, capacity=capacity)
        self.warmed = WarmedTable()
        self.frequent = FrequentTokens(keep=TOP)
        self.trust = MixtureWeights()

    def fork(self) -> "RetrievalMemory":
        twin = copy.copy(self)
        for name in _TABLES:
            setattr(twin, name, getattr(self, name).fork())
        twin.frequent, twin.trust = copy.copy(self.frequent), MixtureWeights()
        twin.frequent.counts, twin.trust.tallies = self.frequent.counts.copy(), dict(self.trust.tallies)
        return twin

    def tensors(self) -> dict[str, Tensor]:
        tallies = [[*key, *counts] for key, counts in dict(self.trust.tallies).items()]
        tensors = {
            **self.warmed.tensors,
            "frequent": torch.tensor(list(dict(self.frequent.counts).items()), dtype=torch.int64).reshape(-1, 2),
            MIXTURE_WEIGHTS: torch.tensor(list(json.dumps(tallies).encode()), dtype=torch.uint8),
        }
        for name in _TABLES:
            tensors.update(pack(name, getattr(self, name).entries()))
        return tensors

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for name in _TABLES:
            getattr(self, name).fill(unpack(name, tensors))
        self.warmed = WarmedTable(tensors)
        self.frequent.add(dict(tensors["frequent"].tolist()))
        tallies = json.loads(bytes(tensors[MIXTURE_WEIGHTS].tolist()))
        self.trust.tallies = {(tuple(situation), kind): (hits, trials) for situation, kind, hits, trials in tallies}

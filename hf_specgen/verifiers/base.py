"""The base class of verifiers, and the walk down a tree that most of them share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.draft_sampling import DraftSampling
from ..core.protocols import AcceptedPath, Sampler, ScoredTree
from ..core.stats import Totals
from ..hf.generate_call import Call


class Verifier(ABC):
    lossless = True
    draft_sampling: DraftSampling | None = None  # how drafts must be sampled; None if any drafts will do

    @property
    def runs_on_device(self) -> bool:
        """Whether the device may choose the tokens: by the match rule, or by the `device_rule` of sampled drafts."""
        return False

    def check(self, model: Any, draft_width: int | None) -> None:  # noqa: B027
        """Refuse a model, or a drafter with hidden states of this size, that it cannot serve."""

    def for_call(self, call: Call, stats: Totals) -> "Verifier":
        """The verifier to use in this call. Threads may share this one, so any settings go into a copy."""
        return self

    @abstractmethod
    def choose(self, scored: Sequence[ScoredTree], nodes: list[int], sampler: Sampler) -> list[int]:
        """The token that follows each of these nodes. There is one tree and one node for each row of `sampler`."""

    def verify(self, scored: Sequence[ScoredTree], sampler: Sampler) -> list[AcceptedPath]:
        """Emit at least one step through `sampler`, and go on for as long as every tree holds the emitted token."""
        paths = [AcceptedPath([], []) for _ in scored]
        nodes, chosen = [0] * len(paths), scored[0].chosen  # the device chooses only for a lone sequence
        while True:
            if chosen is not None and chosen[nodes[0]] < 0:
                chosen = None  # for the further nodes too, since the host now takes over the random numbers
            tokens = sampler.emit(self.choose(scored, nodes, sampler) if chosen is None else [chosen[nodes[0]]])
            children = []
            for one, path, node, token in zip(scored, paths, nodes, tokens, strict=True):
                path.nodes.append(node)
                path.tokens.append(token)
                if (child := one.tree.child(node, token)) is not None:
                    children.append(child)
            if sampler.finished or len(children) < len(paths):
                return paths
            nodes = children


def logits_at(scored: Sequence[ScoredTree], nodes: list[int]) -> Tensor:
    rows = [one.logits[node] for one, node in zip(scored, nodes, strict=True)]
    return rows[0][None] if len(rows) == 1 else torch.stack(rows)

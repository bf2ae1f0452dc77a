"""The interface of a verifier, and the walk that most of them share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..core.draft_sampling import DraftSampling
from ..core.stats import Totals
from ..core.tree import Tree
from ..engine.sampler import Sampler
from ..hf.generate_call import Call


class AcceptedPath(NamedTuple):
    path: list[int]  # accepted nodes, root first
    tokens: list[int]  # the token emitted after each of them


class Scored(NamedTuple):
    """The trees of a cohort's rows, with the target's output."""

    trees: Sequence[Tree]
    logits: Tensor  # [rows, nodes, vocabulary]
    states: Tensor | None = None  # [rows, nodes, width]: what the output head read, if the verifier asked
    best: Sequence[Sequence[int]] | None = None  # [rows, nodes]: the highest logit's token, or -1 if that is unclear

    def logits_at(self, nodes: list[int]) -> Tensor:
        return self.logits[:, nodes[0]] if len(nodes) == 1 else self.logits[range(len(nodes)), nodes]


class Verifier(ABC):
    lossless = True
    drawing: DraftSampling | None = None  # how it needs drafts to be made; None if any will do

    def check(self, model: Any, draft_width: int | None) -> None:  # noqa: B027
        """Refuse a model, or a drafter with hidden states of this width, that it cannot serve."""

    def for_call(self, call: Call, stats: Totals) -> "Verifier":
        """What runs in this call. A verifier may be shared by threads, so it changes only that."""
        return self

    @abstractmethod
    def choose(self, scored: Scored, nodes: list[int], cohort: Sampler) -> list[int]:
        """The token that follows these nodes, one in each row."""

    def verify(self, scored: Scored, cohort: Sampler) -> list[AcceptedPath]:
        """Emit at least one step through `cohort`, and walk on for as long as every tree holds its token."""
        verdicts = [AcceptedPath([], []) for _ in scored.trees]
        nodes = [0] * len(verdicts)
        while True:
            tokens = cohort.emit(self.choose(scored, nodes, cohort))
            children = []
            for tree, verdict, node, token in zip(scored.trees, verdicts, nodes, tokens, strict=True):
                verdict.path.append(node)
                verdict.tokens.append(token)
                if (child := tree.child(node, token)) is not None:
                    children.append(child)
            if cohort.finished or len(children) < len(verdicts):
                return verdicts
            nodes = children

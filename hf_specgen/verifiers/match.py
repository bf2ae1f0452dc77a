"""The match rule."""

from collections.abc import Sequence

from torch import Tensor

from ..cohorts import Cohort
from ..tree import Tree
from .base import Verdict, Verifier


class MatchVerifier(Verifier):
    """Choose each token as plain decoding would, and walk on for as long as the tree holds it.

    Lossless for any draft made without sight of those choices. It takes the same random numbers as
    plain sampling, so a seed gives the same text.
    """

    def verify(self, trees: Sequence[Tree], logits: Tensor, cohort: Cohort) -> list[Verdict]:
        verdicts = [Verdict([], []) for _ in trees]
        nodes = [0] * len(trees)
        while True:
            at_nodes = logits[:, nodes[0]] if len(trees) == 1 else logits[range(len(trees)), nodes]
            tokens = cohort.emit(cohort.draw(cohort.process(at_nodes)))
            children = []
            for tree, verdict, node, token in zip(trees, verdicts, nodes, tokens, strict=True):
                verdict.path.append(node)
                verdict.tokens.append(token)
                if (child := tree.child(node, token)) is not None:
                    children.append(child)
            if cohort.finished or len(children) < len(trees):
                return verdicts
            nodes = children

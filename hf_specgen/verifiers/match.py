"""The match rule."""

from ..engine.sampler import Sampler
from .base import Scored, Verifier


class MatchVerifier(Verifier):
    """Choose each token as plain decoding would.

    Lossless for any draft made without sight of those choices. It takes the same random numbers as
    plain sampling, so a seed gives the same text.
    """

    def choose(self, scored: Scored, nodes: list[int], cohort: Sampler) -> list[int]:
        if cohort.takes_best and scored.best is not None:
            tokens = [best[node] for best, node in zip(scored.best, nodes, strict=True)]
            if min(tokens) >= 0:
                return tokens
        return cohort.draw(cohort.process(scored.logits_at(nodes)))

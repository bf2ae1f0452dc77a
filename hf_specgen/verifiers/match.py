"""The match rule."""

from collections.abc import Sequence

from ..core.protocols import Sampler, ScoredTree
from .base import Verifier, logits_at


class MatchVerifier(Verifier):
    """Chooses each token as plain decoding would, and accepts a draft if it is that token. Lossless for any drafter.

    It takes the same random numbers for a token whatever was drafted, so a seed always gives the same text.
    """

    @property
    def runs_on_device(self) -> bool:
        return True

    def choose(self, scored: Sequence[ScoredTree], nodes: list[int], sampler: Sampler) -> list[int]:
        if sampler.takes_argmax:
            tokens = [one.argmax[node] for one, node in zip(scored, nodes, strict=True)]
            if min(tokens) >= 0:
                return tokens
        return sampler.sample(sampler.process(logits_at(scored, nodes)))

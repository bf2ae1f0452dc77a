"""Lossless rules for drawn drafts."""

import copy
from collections.abc import Callable
from functools import cache

from torch import Tensor

from ..core import draft_sampling
from ..core.draft_sampling import DraftSampling, Scheme, trials
from ..core.stats import Totals
from ..core.tree import Tree
from ..engine.sampler import Sampler, warpers_among
from ..hf.generate_call import Call
from .base import AcceptedPath, Scored, Verifier
from .match import MatchVerifier

Watcher = Callable[[Tree, int, Tensor, int], None]  # gets a tree, a node, the target's probabilities and the token


class RejectionVerifier(Verifier):
    """Recursive rejection sampling (SpecInfer, arXiv 2305.09781; Sequoia, arXiv 2402.12374). Lossless.

    On a chain it is the standard rule. The scheme `"greedy"` makes it the greedy construction (arXiv 2502.18779).
    """

    def __init__(self, name: str, scheme: Scheme = "without-replacement", branches: bool = True) -> None:
        self.name, self.scheme, self._branches = name, scheme, branches
        self.watcher: Watcher | None = None  # sees every choice that the bound for one position applies to

    def for_call(self, call: Call, stats: Totals) -> Verifier:
        if not call.config.do_sample:
            return MatchVerifier()
        own = copy.copy(self)
        own.drawing = DraftSampling(self.name, self.scheme, warpers_among(call.processors), self._branches)
        return own

    def choose(self, scored: Scored, nodes: list[int], cohort: Sampler) -> list[int]:
        tokens, target_probs = [], cohort.process(scored.logits_at(nodes)).softmax(dim=-1)
        for tree, node, probs in zip(scored.trees, nodes, target_probs, strict=True):
            tokens.append(reject_in_turn(tree, node, probs))
            if self.watcher is not None:
                self.watcher(tree, node, probs, tokens[-1])
        return tokens


class TraversalVerifier(RejectionVerifier):
    """Traversal verification (arXiv 2505.12398), which on a chain is block verification (arXiv 2403.10444). Lossless.

    It judges whole paths, so it needs scores for tokens that may never be emitted. Where processors could
    notice, or rows advance in step, it goes token by token instead.
    """

    def verify(self, scored: Scored, cohort: Sampler) -> list[AcceptedPath]:
        tree, logits = scored.trees[0], scored.logits[0]
        if not (tree.distributions and cohort.can_look_ahead):
            return super().verify(scored, cohort)

        @cache
        def probs_at(node: int) -> Tensor:
            return cohort.look_ahead(logits[node, None], tree.path_to(node))[0].softmax(dim=-1)

        path, last = traverse(tree, probs_at)
        tokens = [*tree.path_to(path[-1]), last]
        if self.watcher is not None:
            self.watcher(tree, 0, probs_at(0), tokens[0])
        verdict = AcceptedPath([], [])
        for node, token in zip(path, tokens, strict=True):
            if cohort.scores is not None or cohort.logits is not None:
                cohort.process(logits[node, None])
            verdict.path.append(node)
            verdict.tokens.extend(cohort.emit([token]))
            if cohort.finished:
                break
        return [verdict]


def reject_in_turn(tree: Tree, node: int, target_probs: Tensor) -> int:
    """A token that follows `target_probs` exactly, and is one of the node's children as often as can be."""
    residual = target_probs
    for child, draft_probs in trials(tree, node):
        token, draft_probs = tree.tokens[child], draft_probs.to(residual)
        if draft_sampling.flip((residual[token] / draft_probs[token]).item()):
            return token
        residual, _ = _left_over(residual, draft_probs)
    return draft_sampling.pick(residual)


def traverse(tree: Tree, probs_at: Callable[[int], Tensor]) -> tuple[list[int], int]:
    """The accepted path and one more token. A node is judged only after all below it have failed."""

    def visit(node: int, weight: float) -> tuple[list[int], int] | None:
        if weight <= 0:
            return None
        residual = probs_at(node)
        for child, draft_probs in trials(tree, node):
            token, draft_probs = tree.tokens[child], draft_probs.to(residual)
            if found := visit(child, min(1.0, weight * (residual[token] / draft_probs[token]).item())):
                return [node, *found[0]], found[1]
            residual, mass = _left_over(residual, draft_probs, weight)
            if weight < 1 and (weight := mass / (mass + (1 - weight))) <= 0:
                return None
        return ([node], draft_sampling.pick(residual)) if draft_sampling.flip(weight) else None

    found = visit(0, 1.0)
    assert found is not None  # the root keeps its weight of 1
    return found


def _left_over(target_probs: Tensor, draft_probs: Tensor, weight: float = 1.0) -> tuple[Tensor, float]:
    """The normalised residual, and its mass. If rounding has emptied it, the target stands."""
    left = (weight * target_probs - draft_probs).clamp_(min=0)
    mass = left.sum().item()
    return (left / mass if mass > 0 else target_probs), mass

"""Lossless rules for sampled drafts."""

import copy
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Generator, Tensor

from ..core import draft_sampling
from ..core.device_drafts import SampledChildren
from ..core.draft_sampling import DraftSampling, Scheme, children_with_probs
from ..core.protocols import AcceptedPath, Sampler, ScoredTree
from ..core.stats import Totals
from ..core.tree import Tree
from ..hf.generate_call import Call
from ..hf.processors import warpers_among
from .base import Verifier, logits_at
from .match import MatchVerifier

Watcher = Callable[[Tree, int, Tensor, int], None]  # gets a tree, a node, the target's probabilities and the token


class RejectionVerifier(Verifier):
    """Recursive rejection sampling (SpecInfer, arXiv 2305.09781; Sequoia, arXiv 2402.12374). Lossless.

    On a chain it is the standard rule. The scheme `"greedy"` makes it the greedy construction (arXiv 2502.18779).
    """

    def __init__(self, name: str, scheme: Scheme = "without-replacement", branches: bool = True) -> None:
        self.name, self.scheme, self._branches = name, scheme, branches
        self.watcher: Watcher | None = None  # for the benchmark, which compares these choices with the bound

    @property
    def runs_on_device(self) -> bool:
        return type(self) is RejectionVerifier and self.watcher is None  # a subclass has another rule

    def for_call(self, call: Call, stats: Totals) -> Verifier:
        if not call.config.do_sample:
            return MatchVerifier()
        own, warp = copy.copy(self), warpers_among(call.processors)
        rule = reject_on_device if self.runs_on_device else None
        own.draft_sampling = DraftSampling(self.name, self.scheme, warp, self._branches, device_rule=rule)
        return own

    def choose(self, scored: Sequence[ScoredTree], nodes: list[int], sampler: Sampler) -> list[int]:
        tokens, target_probs = [], sampler.process(logits_at(scored, nodes)).softmax(dim=-1)
        for one, node, probs in zip(scored, nodes, target_probs, strict=True):
            tokens.append(reject_in_turn(one.tree, node, probs, sampler.generator))
            if self.watcher is not None:
                self.watcher(one.tree, node, probs, tokens[-1])
        return tokens


class TraversalVerifier(RejectionVerifier):
    """Traversal verification (arXiv 2505.12398), which on a chain is block verification (arXiv 2403.10444). Lossless.

    It judges whole paths, so it needs scores for tokens that may never be emitted. If a processor keeps
    state, or if rows advance in step, it goes token by token instead.
    """

    def verify(self, scored: Sequence[ScoredTree], sampler: Sampler) -> list[AcceptedPath]:
        tree, logits = scored[0].tree, scored[0].logits
        if not (tree.distributions and sampler.can_look_ahead):
            return super().verify(scored, sampler)

        @cache
        def probs_at(node: int) -> Tensor:
            return sampler.look_ahead(logits[node, None], tree.path_to(node))[0].softmax(dim=-1)

        path, last = traverse(tree, probs_at, sampler.generator)
        tokens = [*tree.path_to(path[-1]), last]
        if self.watcher is not None:
            self.watcher(tree, 0, probs_at(0), tokens[0])
        accepted = AcceptedPath([], [])
        for node, token in zip(path, tokens, strict=True):
            if sampler.keeps_scores:
                sampler.process(logits[node, None])
            accepted.nodes.append(node)
            accepted.tokens.extend(sampler.emit([token]))
            if sampler.finished:
                break
        return [accepted]


def reject_in_turn(tree: Tree, node: int, target_probs: Tensor, generator: Generator | None = None) -> int:
    """A token that follows `target_probs` exactly, and is one of the node's children as often as can be."""
    residual = target_probs
    for child, draft_probs in children_with_probs(tree, node):
        token, draft_probs = tree.tokens[child], draft_probs.to(residual)
        if draft_sampling.bernoulli((residual[token] / draft_probs[token]).item(), generator):
            return token
        residual, _ = _left_over(residual, draft_probs)
    return draft_sampling.categorical(residual, generator)


def reject_on_device(
    target_probs: Tensor, tokens: Tensor, children: SampledChildren, vocabulary_size: int
) -> tuple[Tensor, Tensor]:
    """`reject_in_turn` for all nodes at once, as a `DeviceRule`.

    Children that were not sampled need no test: the final sample picks each of them just as often.
    """
    residual = target_probs / target_probs.sum(dim=-1, keepdim=True)
    dense = residual.new_zeros((len(residual), vocabulary_size)).scatter_(1, children.candidates, children.probs)
    draft_probs, accepted = dense.gather(1, tokens), torch.full_like(tokens[:, :1], -1)
    for token, share, mass, uniform in zip(*(part.split(1, dim=1) for part in children[2:]), strict=True):
        is_tested = (share > 0) & (accepted < 0)
        wanted = (residual * (tokens == token)).sum(dim=-1, keepdim=True)
        accepted = token.where(is_tested & (uniform * share < wanted * mass), accepted)
        left = (residual - draft_probs / mass).clamp_(min=0)
        total = left.sum(dim=-1, keepdim=True)
        residual = (left / total).where(is_tested & (total > 0), residual)
    return accepted[:, 0], residual


def traverse(
    tree: Tree, probs_at: Callable[[int], Tensor], generator: Generator | None = None
) -> tuple[list[int], int]:
    """The accepted path and one more token. A node is judged only after all below it have failed."""

    def visit(node: int, weight: float) -> tuple[list[int], int] | None:
        if weight <= 0:
            return None
        residual = probs_at(node)
        for child, draft_probs in children_with_probs(tree, node):
            token, draft_probs = tree.tokens[child], draft_probs.to(residual)
            if found := visit(child, min(1.0, weight * (residual[token] / draft_probs[token]).item())):
                return [node, *found[0]], found[1]
            residual, mass = _left_over(residual, draft_probs, weight)
            if weight < 1 and (weight := mass / (mass + (1 - weight))) <= 0:
                return None
        return (
            ([node], draft_sampling.categorical(residual, generator))
            if draft_sampling.bernoulli(weight, generator)
            else None
        )

    found = visit(0, 1.0)
    assert found is not None  # the root keeps its weight of 1
    return found


def _left_over(target_probs: Tensor, draft_probs: Tensor, weight: float = 1.0) -> tuple[Tensor, float]:
    """The normalised residual, and its mass. If rounding has emptied it, `target_probs` is returned."""
    left = (weight * target_probs - draft_probs).clamp_(min=0)
    mass = left.sum().item()
    return (left / mass if mass > 0 else target_probs), mass

"""DIVERSED: verification against a mixture of target and draft."""

import copy
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...checkpoints import Contents, Savable, TargetIdentity, check_made_for, read_saved
from ...checkpoints.networks import saved_network
from ...checkpoints.published import Checkpoint
from ...checkpoints.published.diversed import HEAD, read_ensemble_head
from ...core import draft_sampling
from ...core.draft_sampling import DraftSampling, Scheme
from ...core.protocols import Sampler, ScoredTree
from ...core.stats import Totals
from ...core.tree import DraftDistribution
from ...hf.config import layer_count
from ...hf.generate_call import Call
from ...hf.pretrained import check_hub_options, file_finder
from ...hf.processors import final_warpers, warpers_among
from ...networks.ensemble_head import EnsembleHead, head_features
from ...runner import ModelRunner
from ..base import Verifier, logits_at
from ..rejection import reject_in_turn
from .limit import DivergenceLimit, checked_limit
from .mixture import BANNED, checked_weight, divergence, mix, total_variation

Saved = tuple[Contents, TargetIdentity]


class Mixing(NamedTuple):
    """One token that was chosen from a mixture."""

    row: int
    token: int
    weight: float
    acceptance: float  # the probability that a single draft would be accepted
    target_probs: Tensor
    draft_probs: Tensor
    features: Tensor | None  # what the head read


class EnsembleVerifier(Verifier, Savable):
    """DIVERSED (arXiv 2604.07622). **Lossy**: wherever there are drafts, the text follows

        weight × the target + (1 - weight) × the drafter

    so a lower `weight` accepts more drafts, and differs more from the target. `from_pretrained` loads a head that
    chooses the weight for each token. Beyond the paper, it verifies trees, and keeps bans.

    Args:
        weight: By default 0.5, or 0 beside `max_divergence`.
        max_divergence: The most KL divergence from the target that each text may have, in nats per token. It is spent
            on the tokens where it gains most acceptance, and no token's weight is below `weight`.
    """

    _stats: Totals
    _warp: Any
    _limits: dict[int, DivergenceLimit]
    max_divergence: float | None = None

    def __init__(self, weight: float | None = None, *, max_divergence: float | None = None) -> None:
        self.max_divergence = checked_limit(max_divergence)
        default = 0.5 if max_divergence is None else 0.0
        self.weight: float | None = checked_weight(default if weight is None else weight)
        self._head: EnsembleHead | None = None
        self._source = ""
        self._saved: Saved | None = None
        self._watcher: Callable[[Mixing], None] | None = None

    @classmethod
    def from_pretrained(
        cls, source: str | os.PathLike[str], *, max_divergence: float | None = None, **hub: Any
    ) -> "EnsembleVerifier":
        """From a folder or Hub id that holds the result of `hf-specgen train diversed`, or the authors' files."""
        check_hub_options(hub, "max_divergence")
        checked_limit(max_divergence)
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"`source` must be a folder or a Hub id, not a {type(source).__name__}.")
        name, find = os.fspath(source), file_finder(source, **hub)
        if (saved := read_saved(name, find)) is not None:
            head = saved_network(saved[0], "ensemble_head", name)
        else:
            head = read_ensemble_head(Checkpoint(name, find))
        if head is None:
            raise FileNotFoundError(
                f"No ensemble head was found at {name!r}: give the folder or Hub id that holds the result of "
                f"`hf-specgen train diversed`, or the authors' {HEAD}."
            )
        return cls._with_head(head, name, saved)._limited_to(max_divergence)

    @classmethod
    def _with_head(cls, head: EnsembleHead, name: str, saved: Saved | None = None) -> "EnsembleVerifier":
        verifier: Any = cls()
        verifier.weight, verifier._head, verifier._source, verifier._saved = None, head.float(), name, saved
        return verifier

    def _to_save(self) -> Saved:
        if self._saved is None:
            raise ValueError(f"{self!r} has no head from `hf-specgen train diversed`, and only those can be saved.")
        return self._saved

    def _limited_to(self, max_divergence: float | None) -> "EnsembleVerifier":
        own = copy.copy(self)
        own.max_divergence = checked_limit(max_divergence)
        return own

    def _watched_by(self, watcher: Callable[[Mixing], None] | None) -> "EnsembleVerifier":
        own = copy.copy(self)
        own._watcher = watcher
        return own

    @property
    def lossless(self) -> bool:  # type: ignore[override]
        return self.weight == 1 or self.max_divergence == 0

    def check(self, model: Any, draft_width: int | None) -> None:
        if self._head is None:
            return
        if self._saved is not None:
            check_made_for(self._saved[1], model, self._source, "diversed")
        config, width = self._head.config, getattr(model.get_output_embeddings(), "in_features", None)
        if not config.fits(draft_width, width):
            raise ValueError(
                f"The head in {self._source!r} reads {config}, not {draft_width} and {width}: "
                "use the pair that it was trained for."
            )
        if model.config.is_encoder_decoder or not ModelRunner.of(model).returns_hidden_states([layer_count(model)]):
            raise ValueError(f"A head cannot read this {type(model).__name__}'s last states: use a fixed `weight`.")

    def for_call(self, call: Call, stats: Totals) -> Verifier:
        if call.config.watermarking_config is not None and not self.lossless:
            raise ValueError("The drafter's share of a mixture would carry no watermark: use a lossless verifier.")
        own, scheme = copy.copy(self), _scheme(call)
        own._stats, own._warp = stats, warpers_among(final_warpers(call.processors))
        own._limits, name = {}, f"ensemble {self.weight or self._source} {self.max_divergence} {scheme}"
        own.draft_sampling = DraftSampling(name, scheme, own._warp, needs_hidden_states=self._head is not None)
        return own

    def choose(self, scored: Sequence[ScoredTree], nodes: list[int], sampler: Sampler) -> list[int]:
        assert self.draft_sampling is not None
        logits, is_greedy, tokens = logits_at(scored, nodes), self.draft_sampling.scheme == "top", []
        unwarped, scores = sampler.process_in_two(logits)
        for member, (one, node) in enumerate(zip(scored, nodes, strict=True)):
            tree, generator = one.tree, sampler.generator
            target_probs = scores[member].softmax(dim=-1)
            limit = None if sampler.is_padding(member) else self._count_token(one.key)
            if (draft := tree.distributions.get(node)) is None or sampler.is_padding(member):
                tokens.append(
                    int(scores[member].argmax()) if is_greedy else draft_sampling.categorical(target_probs, generator)
                )
                continue
            draft_probs = self._processed(draft, logits[member], unwarped[member], target_probs)
            state = None if one.last_states is None else one.last_states[node]
            weight, features = self._weight_at(draft, state, draft_probs, target_probs)
            weight = weight if limit is None else limit.spend(weight, target_probs, draft_probs)
            mixture = mix(target_probs, draft_probs, weight)
            tokens.append(int(mixture.argmax()) if is_greedy else reject_in_turn(tree, node, mixture, generator))
            self._stats.summed_variation += total_variation(target_probs, mixture).item()
            self._stats.summed_divergence += divergence(target_probs, mixture).item()
            if self._watcher is not None:
                row, token = one.key, tokens[-1]
                acceptance = token == draft.logits.argmax() if is_greedy else 1 - total_variation(draft_probs, mixture)
                self._watcher(Mixing(row, token, weight, float(acceptance), target_probs, draft_probs, features))
        return tokens

    def _count_token(self, key: int) -> DivergenceLimit | None:
        if self.max_divergence is None:
            return None
        limit = self._limits.setdefault(key, DivergenceLimit(self.max_divergence))
        limit.count_token()
        return limit

    def _weight_at(
        self, draft: DraftDistribution, target_state: Tensor | None, draft_probs: Tensor, target_probs: Tensor
    ) -> tuple[float, Tensor | None]:
        if self.weight is not None:
            return self.weight, None
        if self._head is None or draft.hidden_state is None or target_state is None:
            raise ValueError("The draft model does not return the states that the head reads: use a fixed `weight`.")
        features = head_features(draft.hidden_state, target_state, draft_probs, target_probs)
        return self._head(features).nan_to_num(1.0).item(), features

    def _processed(self, draft: DraftDistribution, logits: Tensor, unwarped: Tensor, target_probs: Tensor) -> Tensor:
        """The drafter's distribution, shifted as processors shifted the target's. None runs: it may keep state."""
        change = (unwarped - logits.to(unwarped)).where(unwarped >= BANNED, -torch.inf)
        if not change.any():
            return draft.probs.to(target_probs)
        moved = draft.logits.to(change) + change
        if (moved < BANNED).all():  # nothing that the drafter knows is allowed
            return target_probs
        return self._warp(moved[None])[0].softmax(dim=-1)

    def __repr__(self) -> str:
        setting = f"weight={self.weight}" if self._head is None else f"head={self._source!r}"
        limit = "" if self.max_divergence is None else f", max_divergence={self.max_divergence}"
        return f"{type(self).__name__}({setting}{limit})"


def _scheme(call: Call) -> Scheme:
    return "without-replacement" if call.config.do_sample else "top"

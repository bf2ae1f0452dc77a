"""Runs any drafter for one engine: it grows the trees of all sequences together, one step at a time."""

from collections.abc import Mapping
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch

from ..core.device_drafts import DeviceDrafts
from ..core.draft_budget import DraftBudget
from ..core.protocols import DraftRequest, VerifyResult
from ..core.stats import Waits
from ..core.tree import Tree
from ..runner import Batch
from .acceptance import RankRates
from .drafts import LikeliestDraft, SampledDraft

if TYPE_CHECKING:
    from .base import Drafter, DraftOutput

Draft = LikeliestDraft | SampledDraft


class Proposer:
    device_drafts: DeviceDrafts | None = None

    def __init__(self, drafter: "Drafter[Any]", target: Batch | None) -> None:
        """There is no `target` when Transformers' own loop runs the model."""
        self.drafter, self._target = drafter, target
        self.branches = drafter.settings.shape == "tree"
        self.states: dict[int, Any] = {}  # each sequence's `DraftState`
        self._rank_rates: dict[int, RankRates] = {}  # of the sequences whose drafts are sampled
        self._step_seconds = 0.0
        if target is not None and drafter.aux_layers:
            target.capture_aux_states(drafter.aux_layers)

    def add(self, key: int, request: DraftRequest) -> None:
        if (sampling := request.sampling) is not None:
            self.drafter.check_can_sample()
            self._rank_rates[key] = self.drafter.rank_rates((sampling.name, self.branches and sampling.branches))
        state = self.states[key] = self.drafter.for_user(request.user).begin(request)
        if self._target is not None:
            state.with_kernels, state.place = self._target.with_kernels, (self._target, key)

    def remove(self, key: int) -> None:
        self._rank_rates.pop(key, None)
        self.states.pop(key).close()

    def takes_guide(self, key: int) -> bool:
        """Whether this sequence's trees are searched for on the host, where the budget's guide has a say."""
        return self.states[key].request.sampling is None

    def in_turn(self, keys: list[int]) -> list[int]:
        return keys

    def submit(self, trees: Mapping[int, Tree]) -> Waits:
        return Waits()

    @torch.no_grad()
    def catch_up(self) -> None:
        self.drafter.catch_up(list(self.states.values()))

    @torch.no_grad()
    def propose(self, budgets: Mapping[int, DraftBudget]) -> dict[int, Tree | Exception]:
        drafts = {key: self._draft(key, budget) for key, budget in budgets.items()}
        errors: dict[int, Exception] = {}
        self._step_seconds *= 0.95  # so that one slow step cannot rule out all later ones
        growing = {key: draft for key, draft in drafts.items() if not draft.is_done}
        while growing:
            outputs = self._step(list(growing.values()), budgets[next(iter(growing))])
            for key, draft in growing.items():
                try:
                    draft.advance(outputs.get(draft.state))
                except Exception as error:
                    errors[key] = error
            growing = {key: draft for key, draft in growing.items() if not draft.is_done and key not in errors}
        return {key: errors.get(key) or draft.result() for key, draft in drafts.items()}

    def _draft(self, key: int, budget: DraftBudget) -> Draft:
        state = self.states[key]
        if (sampling := state.request.sampling) is None:
            return LikeliestDraft(state, budget)
        assert self._target is not None
        return SampledDraft(state, budget, sampling, self._rank_rates[key], self._target.vocabulary_size)

    def _step(self, drafts: list[Draft], budget: DraftBudget) -> Mapping[Any, "DraftOutput"]:
        """Run the drafter's network, if it has one and if that is worth the time."""
        if not (paths := {draft.state: own for draft in drafts if (own := draft.paths)}):
            return {}
        # The scheduler has already decided on a round's first step. That one can cost far more than the others.
        is_first = [()] in paths.values()
        if not is_first and not budget.is_worth(sum(draft.expected_tokens for draft in drafts), self._step_seconds):
            return {}
        start = perf_counter()
        outputs = self.drafter.next_logits(paths)
        seconds = perf_counter() - start
        self._step_seconds = self._step_seconds if is_first else seconds
        for state, output in outputs.items():
            state.network_seconds += seconds / len(paths)
            state.note(paths[state], output, budget)
        return outputs

    def observe(self, key: int, result: VerifyResult) -> None:
        if (rates := self._rank_rates.get(key)) is not None:
            for node, token in zip(result.path, result.tokens, strict=True):
                rates.learn([result.tree.tokens[child] for child in result.tree.children(node)], token)
        self.states[key].observe(result)

    def learn_deferred(self) -> None:
        """Called while the device replays a round, for any learning that the trees of that round could do without."""

"""Gives any drafter's trees the help of what is already known: long copies, predictions, documents and grammars."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..core.device_drafts import DeviceDrafts
from ..core.draft_budget import DraftBudget
from ..core.protocols import DraftRequest, VerifyResult
from ..core.stats import Waits
from ..core.tree import Tree
from ..runner import Batch
from .best_first import grow_tree
from .copying import Copier
from .guide import LONG_RUN, SequenceGuide

if TYPE_CHECKING:
    from .base import Drafter

USUAL_DRAFTS, RATE = 2.0, 1 / 8  # accepted in a round of the drafter's own, before and as that is learned


class GuidedProposer:
    """Trees that are sampled, or built on the device, cannot take in a guide's tokens.

    Their sequences get the guide's own tree in the rounds in which that is expected to gain more. The choice depends
    only on earlier text, so it cannot bias a verifier.
    """

    def __init__(self, drafter: "Drafter[Any]", target: Batch | None) -> None:
        self._drafter, self._inner = drafter, drafter.proposer(target)
        self.branches = self._inner.branches
        self._guides: dict[int, SequenceGuide] = {}
        self._alone: dict[int, Tree] = {}  # this round's trees in which the drafter had no part
        self._usual_drafts = USUAL_DRAFTS

    @property
    def device_drafts(self) -> DeviceDrafts | None:
        return self._inner.device_drafts

    def add(self, key: int, request: DraftRequest) -> None:
        self._inner.add(key, request)
        drafter, copier = self._drafter.for_user(request.user), None
        if drafter.has_retrieval or drafter.documents or request.prediction is not None:
            copier = Copier(request, drafter.documents, drafter.match_rates(), from_text=drafter.has_retrieval)
        if copier is not None or request.constraints:
            self._guides[key] = SequenceGuide(copier, request.constraints)

    def remove(self, key: int) -> None:
        self._guides.pop(key, None)
        self._inner.remove(key)

    def is_sure(self, key: int) -> bool:
        return key in self._guides and self._guides[key].sure_length > 1

    def in_turn(self, keys: list[int]) -> list[int]:
        return self._inner.in_turn(keys)

    def submit(self, trees: Mapping[int, Tree]) -> Waits:
        return self._inner.submit(trees)

    def catch_up(self) -> None:
        if not all(map(self._has_long_run, self._inner.states)):
            self._inner.catch_up()

    def _has_long_run(self, key: int) -> bool:
        return key in self._guides and self._guides[key].sure_length == LONG_RUN

    def propose(self, budgets: Mapping[int, DraftBudget]) -> Mapping[int, Tree | Exception]:
        self._alone, others = {}, dict(budgets)
        for key, budget in budgets.items():
            if (guide := self._guides.get(key)) is None:
                continue
            guided, is_long = replace(budget, guide=guide), self._has_long_run(key)
            if self._inner.takes_guide(key) and not is_long:
                others[key] = guided
                continue
            tree = grow_tree(self._inner.states[key].tokens[-1], lambda _: (), guided)
            if is_long or sum(tree.chances) - 1 > min(self._usual_drafts, 0.75 * budget.chain_length):
                self._alone[key] = tree
                del others[key]
        return {**self._inner.propose(others), **self._alone}

    def observe(self, key: int, result: VerifyResult) -> None:
        if self._alone.pop(key, None) is None and len(result.tree) > 1:
            self._usual_drafts += RATE * (len(result.path) - 1 - self._usual_drafts)
        self._inner.observe(key, result)
        if key in self._guides:
            self._guides[key].advance(result.tokens)

    def learn_deferred(self) -> None:
        self._inner.learn_deferred()

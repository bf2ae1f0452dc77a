"""Drafting for a model that several processes share: the first rank drafts, and the others score its trees."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ..core.draft_budget import DraftBudget
from ..core.protocols import DraftRequest, VerifyResult
from ..core.tree import Tree
from .guided_proposer import GuidedProposer

logger = logging.getLogger(__name__)


class FirstRankProposer(GuidedProposer):
    """An error here would end a sequence on this rank alone, and leave the others waiting. So it only ends drafting."""

    _has_failed = False

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            if not self._has_failed:
                logger.exception("The drafter failed, so this call goes on without drafts.")
            self._has_failed = True

    def add(self, key: int, request: DraftRequest) -> None:
        with self._guarded():
            super().add(key, request)

    def remove(self, key: int) -> None:
        with self._guarded():
            super().remove(key)

    def catch_up(self) -> None:
        with self._guarded():
            if not self._has_failed:
                super().catch_up()

    def propose(self, budgets: Mapping[int, DraftBudget]) -> Mapping[int, Tree | Exception]:
        with self._guarded():
            trees = {} if self._has_failed else super().propose(budgets)
            for error in (one for one in trees.values() if isinstance(one, Exception)):
                raise error
            return trees
        return {}

    def observe(self, key: int, result: VerifyResult) -> None:
        with self._guarded():
            if not self._has_failed:
                super().observe(key, result)

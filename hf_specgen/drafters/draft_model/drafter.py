"""Speculative decoding with a draft model."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter
from typing import Any, cast

from torch import Tensor

from ...core.top_k import TOP, top_k_of
from ...core.tree import MAX_NODES, TYPICAL_ACCEPTANCE, Children, DraftBudget, TokenPath, Tree, TreeBuilder
from ...hf.config import position_limit
from ...runner import ModelRunner, Unsupported
from ..acceptance import AcceptanceRates
from ..base import Drafter, DraftRequest, DraftState, Reading, Settings, Turn, VerifyResult
from .reader import Reader, Row
from .vocabulary import Vocabulary

logger = logging.getLogger(__name__)


class ModelDrafter(Drafter[AcceptanceRates]):
    """Leviathan et al., arXiv 2211.17192. Lossless.

    Its own drafts are the model's likeliest tokens at any temperature, grown a few nodes per draft pass.
    The rows of a batch share those passes if the model takes trees.
    """

    lacks_distribution = None

    def __init__(self, model: Any, settings: Settings, draft_model: Any, vocabulary: Vocabulary) -> None:
        self.draft_model, self.vocabulary = draft_model, vocabulary
        self.hidden_size = getattr(draft_model.get_output_embeddings(), "in_features", None)
        super().__init__(model, settings)
        if obstacle := self.as_target().warm_up(timed=False):
            raise ValueError(
                f"This {type(draft_model).__name__} cannot draft, so choose another model or the default drafter: "
                f"{obstacle}."
            )

    def as_target(self) -> ModelRunner:
        return ModelRunner(self.draft_model, self.settings.kernels, self.settings.prepack)

    def loaded_memory(self) -> AcceptanceRates:
        return AcceptanceRates()

    def begin(self, request: DraftRequest) -> "ModelState":
        return ModelState(request, self)

    def catch_up(self, states: Sequence[Any]) -> None:
        for reader, own in _by_reader([state for state in states if state.can_draft]).items():
            if reader is not None:
                reader.settle([state.row for state in own])
            if reader is None or reader.is_full:
                self._start(own)
        for reader in filter(None, _by_reader(states)):
            reader.read_backlog()

    def _start(self, states: Sequence["ModelState"]) -> None:
        """Read the texts, or only their ends if the draft model's context is too short for them."""
        draft, limit, texts = self.as_target(), position_limit(self.draft_model), []
        for state in states:
            text = self.vocabulary.spelled(state.tokens)
            texts.append(text[-(limit // 2) :] if len(text) > limit * 2 // 3 else text)
            state.reader, state.row = None, Row(state.tokens, len(state.tokens), text[-1:])
        if min(map(len, texts)) < 2:
            return
        try:
            shared = draft.open_own_batch([text[:-1] for text in texts]) if len(states) > 1 else None
            together = shared and Reader(shared, [state.row for state in states], self.vocabulary)
            for state, text in zip(states, texts, strict=True):
                state.reader = together or Reader(
                    draft.open_own(text[:-1], state.encoder_inputs), [state.row], self.vocabulary
                )
        except Unsupported as obstacle:
            logger.warning("The draft model cannot draft: %s.", obstacle)
            for state in states:
                state.reader, state.can_draft = None, False

    def propose(self, turn: Turn) -> dict[int, Tree]:
        states = cast(list[ModelState], list(turn.states.values()))
        return dict(zip(turn.states, self.trees(states, [turn.allowances[row] for row in turn.states]), strict=True))

    def trees(self, states: Sequence["ModelState"], allowances: Sequence[DraftBudget]) -> list[Tree]:
        outlook = ModelOutlook(states)
        growths = [state.growth(one, outlook.branches) for state, one in zip(states, allowances, strict=True)]
        pass_seconds = 0.0
        while any(growth.frontier for growth in growths):
            hoped = TYPICAL_ACCEPTANCE * sum(one.tree.chances[node] for one in growths for node in one.frontier)
            paths = [[one.tree.path_to(node) for node in one.frontier] for one in growths]
            readings: list[Reading | None] = [None] * len(states)
            if hoped >= allowances[0].tokens_per_second * pass_seconds:
                began, readings = perf_counter(), outlook.read_own(paths)
                pass_seconds = perf_counter() - began
            for state, growth, own, reading in zip(states, growths, paths, readings, strict=True):
                growth.advance([[] for _ in own] if reading is None else state.children(own, reading.logits))
        return [growth.result() for growth in growths]

    @contextmanager
    def outlook(self, states: Sequence[Any], with_states: bool) -> Iterator["ModelOutlook"]:
        for reader in filter(None, _by_reader(states) if with_states else ()):
            reader.session.tap_last()
        yield ModelOutlook(states)


class ModelState(DraftState):
    def __init__(self, request: DraftRequest, drafter: ModelDrafter) -> None:
        super().__init__(request)
        self._drafter, self._rates, self.vocabulary = drafter, drafter.memory, drafter.vocabulary
        self.encoder_inputs = request.encoder_inputs
        self.can_draft = request.encoder_inputs is not None or not drafter.draft_model.config.is_encoder_decoder
        self.reader: Reader | None = None
        self.row = Row(self.tokens)
        self._offers: dict[TokenPath, list[tuple[int, float]]] = {}  # this round's predictions

    def catch_up(self) -> None:
        self._drafter.catch_up([self])

    def propose(self, allowance: DraftBudget) -> Tree:
        return self._drafter.trees([self], [allowance])[0]

    def growth(self, allowance: DraftBudget, can_branch: bool) -> TreeBuilder:
        allowance = replace(allowance, branches=allowance.branches and can_branch)
        width = max(4, len(allowance.min_probs) // 8) if allowance.branches else 1
        return TreeBuilder(self.tokens[-1], allowance, width)

    def children(self, paths: list[TokenPath], logits: Tensor) -> list[Children]:
        for path, prediction in zip(paths, top_k_of(logits, TOP), strict=True):
            merged: dict[int, float] = {}
            for piece, probability in zip(*prediction, strict=True):
                if (token := self.vocabulary.to_target(piece)) is not None:
                    merged[token] = merged.get(token, 0.0) + probability
            self._offers[path] = list(merged.items())
        return [self._rates.children(self._offers[path]) for path in paths]

    def learn(self, outcome: VerifyResult) -> None:
        self._rates.learn_along(self._offers, outcome.tokens)
        self._offers = {}


class ModelOutlook:
    depth = MAX_NODES

    def __init__(self, states: Sequence[ModelState]) -> None:
        self._states = states
        self._groups = {reader: own for reader, own in _by_reader(states).items() if reader is not None}
        self.branches = all(reader.session.branches for reader in self._groups)

    def read(self, paths: Sequence[list[TokenPath]]) -> list[Reading | None]:
        return [
            reading and Reading(state.vocabulary.logits_for_target(reading.logits), reading.states)
            for state, reading in zip(self._states, self.read_own(paths), strict=True)
        ]

    def read_own(self, paths: Sequence[list[TokenPath]]) -> list[Reading | None]:
        """Over the draft model's vocabulary."""
        asked, found = dict(zip(self._states, paths, strict=True)), dict[ModelState, Reading | None]()
        for reader, own in self._groups.items():
            found.update(zip(own, reader.read([asked[state] for state in own]), strict=True))
        return [found.get(state) for state in self._states]


def _by_reader(states: Sequence[ModelState]) -> dict[Reader | None, list[ModelState]]:
    groups: dict[Reader | None, list[ModelState]] = {}
    for state in states:
        groups.setdefault(state.reader, []).append(state)
    return groups

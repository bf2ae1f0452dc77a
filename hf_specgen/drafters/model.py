"""Drafts from a smaller language model."""

import logging
from dataclasses import replace
from time import perf_counter
from typing import Any

from ..target import Target, Unsupported, position_limit
from ..target.session import Session
from ..tree import TYPICAL_ACCEPTANCE, Allowance, Children, Tree, grow_tree
from .acceptance import AcceptanceRates
from .base import Drafter, DraftState, Outcome, Request, Settings
from .predictions import Prediction, top_predictions
from .vocabulary import SharedVocabulary, TranslatedVocabulary

logger = logging.getLogger(__name__)
TOP = 8
BACKLOG = 8  # unread tokens that a draft's first pass takes along
CATCH_UP_STEP = 128


class ModelDrafter(Drafter[AcceptanceRates]):
    """Speculative decoding with a draft model (Leviathan et al., arXiv 2211.17192). Lossless.

    Drafts are the model's likeliest tokens at any temperature, grown a few nodes per draft pass.
    """

    def __init__(
        self, model: Any, settings: Settings, draft_model: Any, vocabulary: SharedVocabulary | TranslatedVocabulary
    ) -> None:
        self.draft_model, self.vocabulary = draft_model, vocabulary
        super().__init__(model, settings)
        if obstacle := self.as_target().warm_up(timed=False):
            raise ValueError(
                f"This {type(draft_model).__name__} cannot draft, so choose another model or the default drafter: "
                f"{obstacle}."
            )

    def as_target(self) -> Target:
        return Target(self.draft_model, self.settings.kernels, self.settings.prepack)

    def loaded_memory(self) -> AcceptanceRates:
        return AcceptanceRates()

    def begin(self, request: Request) -> "ModelState":
        return ModelState(request, self)


class ModelState(DraftState):
    def __init__(self, request: Request, drafter: ModelDrafter) -> None:
        super().__init__(request)
        self._drafter, self._rates, self._vocabulary = drafter, drafter.memory, drafter.vocabulary
        self._encoder_inputs = request.encoder_inputs
        self._can_draft = request.encoder_inputs is not None or not drafter.draft_model.config.is_encoder_decoder
        self._session: Session | None = None
        self._limit = 0
        self._unread: list[int] = []  # the draft model's tokens after its cache
        self._scratch: Tree | None = None  # what it ran for the last draft, starting with the unread tokens
        self._offers: dict[tuple[int, ...], list[tuple[int, float]]] = {}  # its predictions, by path from the root
        self._pass_seconds = 0.0

    def catch_up(self) -> None:
        if not self._can_draft:
            return
        headroom = min(32, self._limit // 4)
        if self._session is None or self._session.context + len(self._unread) + headroom >= self._limit:
            self._start()
        while self._session is not None and len(self._unread) > BACKLOG:
            chunk = self._unread[: min(CATCH_UP_STEP, len(self._unread) - 1)]
            self._session.score([Tree.chain(chunk)], last_only=True)
            self._session.keep([range(len(chunk))])
            del self._unread[: len(chunk)]

    def _start(self) -> None:
        """Read the text, or only its end if the draft model's context is too short for it."""
        draft = self._drafter.as_target()
        self._limit = position_limit(draft.model)
        text = self._translate(self.tokens)
        if len(text) > self._limit * 2 // 3:
            text = text[-(self._limit // 2) :]
        if len(text) < 2:
            return
        try:
            self._session, self._unread = draft.open_own(text[:-1], self._encoder_inputs), text[-1:]
        except Unsupported as obstacle:
            logger.warning("The draft model cannot draft: %s.", obstacle)
            self._session, self._can_draft = None, False

    def _translate(self, tokens: list[int]) -> list[int]:
        return [piece for token in tokens for piece in self._vocabulary.to_draft(token)]

    def propose(self, allowance: Allowance) -> Tree:
        session = self._session
        if session is None:
            return Tree.root(self.tokens[-1])
        scratch = Tree.chain(self._unread)
        places = {0: len(scratch) - 1}  # where each node of the draft ends in the scratch tree
        paths: dict[int, tuple[int, ...]] = {0: ()}

        def expand(tree: Tree, nodes: list[int]) -> list[Children]:
            start = len(scratch) if self._scratch else 0
            if start:
                hoped = TYPICAL_ACCEPTANCE * sum(tree.chances[node] for node in nodes)
                size = start + len(self._translate([tree.tokens[node] for node in nodes]))
                if hoped < allowance.tokens_per_second * self._pass_seconds or session.context + size > self._limit:
                    return [[] for _ in nodes]
                for node in nodes:
                    paths[node] = (*paths[tree.parents[node]], tree.tokens[node])
                    places[node] = places[tree.parents[node]]
                    for piece in self._vocabulary.to_draft(tree.tokens[node]):
                        known = scratch.child(places[node], piece)
                        places[node] = scratch.add(places[node], piece) if known is None else known
            predictions = self._run(session, scratch, start)
            return [self._children(paths[node], predictions.get(places[node])) for node in nodes]

        allowance = replace(allowance, branches=allowance.branches and session.branches)
        width = max(4, len(allowance.least_chances) // 8) if allowance.branches else 1
        return grow_tree(self.tokens[-1], expand, allowance, width)

    def _run(self, session: Session, scratch: Tree, start: int) -> dict[int, Prediction]:
        if start == len(scratch):
            return {}
        began = perf_counter()
        self._scratch = scratch
        logits = session.score([scratch], start, last_only=start == 0).logits[0]
        predictions = top_predictions(logits, TOP)
        self._pass_seconds = perf_counter() - began
        return dict(enumerate(predictions, start=len(scratch) - len(predictions)))

    def _children(self, path: tuple[int, ...], prediction: Prediction | None) -> Children:
        merged: dict[int, float] = {}
        for piece, probability in zip(*(prediction or ((), ())), strict=True):
            if (token := self._vocabulary.to_target(piece)) is not None:
                merged[token] = merged.get(token, 0.0) + probability
        self._offers[path] = list(merged.items())
        return self._rates.children(self._offers[path])

    def learn(self, outcome: Outcome) -> None:
        for depth, emitted in enumerate(outcome.tokens):
            self._rates.learn(self._offers.get(tuple(outcome.tokens[:depth]), ()), emitted)
        self._offers = {}
        if self._session is None:
            return
        self._unread += self._translate(outcome.tokens)
        if self._scratch is not None:
            path = self._scratch.follow(self._unread[1:-1])  # the newest token stays unread: its logits are needed
            self._session.keep([path])
            del self._unread[: len(path)]
            self._scratch = None

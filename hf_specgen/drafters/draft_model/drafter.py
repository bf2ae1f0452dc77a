"""Speculative decoding with a draft model."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...core.draft_budget import Candidates, DraftBudget
from ...core.protocols import DraftRequest, VerifyResult
from ...core.top_k import NO_TOKENS, TOP, TopK, top_k_of
from ...core.tree import MAX_NODES, TokenPath
from ...hf.config import position_limit
from ...hf.ranks import Ranks
from ...runner import Batch, Unsupported
from ...runner.probe import read_prompts
from ...runner.replay import ReplayBatch
from ...utils.text import first_sentence
from ..base import DraftOutput, DraftState, Settings
from ..cascade import CascadeDrafter
from ..cascade.estimates import Reliability
from ..device import DeviceProposer
from ..proposer import Proposer
from ..retrieval.drafter import tables_for
from .inputs import call_with_media, encoder_states
from .runner import DraftRow, DraftRunner
from .steps import ModelSteps
from .vocabulary import SharedVocabulary, Vocabulary

logger = logging.getLogger(__name__)
EXCERPT_TOKENS = 128  # until a draft model has been right once, it reads only so much of the end of one text


class ModelDrafter(CascadeDrafter):
    """Leviathan et al., arXiv 2211.17192. Lossless.

    Its drafts are the draft model's likeliest tokens at any temperature, and each pass of it adds a few nodes.
    The sequences of a batch share those passes if the draft model takes flat ones.
    """

    lacks_distribution = None
    prior = Reliability(sharpness=1.3, retrieval=3.0, first_choice=0.8, any_choice=0.97)

    def __init__(
        self, model: Any, settings: Settings, draft_model: Any, vocabulary: Vocabulary, **retrieval: Any
    ) -> None:
        if Ranks.of(draft_model).are_several:
            raise ValueError("Only one rank drafts, so a draft model cannot be split: load it whole.")
        self.draft_model, self.vocabulary = draft_model, vocabulary
        self.hidden_size = getattr(draft_model.get_output_embeddings(), "in_features", None)
        super().__init__(model, settings, tables_for(**retrieval))
        if obstacle := self.runner_for(draft_model).warm_up(timed=False, is_target=False):
            raise ValueError(
                f"This {type(draft_model).__name__} cannot draft, so choose another model or the default drafter: "
                f"{obstacle}."
            )

    def proposer(self, target: Batch | None) -> Proposer:
        if self._loaded_tables is not None:
            return super().proposer(target)
        if isinstance(target, ReplayBatch) and isinstance(self.vocabulary, SharedVocabulary):
            return DeviceProposer(self, target, ModelSteps(self.vocabulary.size, target, id(self.draft_model)))
        return Proposer(self, target)

    def begin(self, request: DraftRequest) -> "ModelState":
        return ModelState(request, self)

    def catch_up(self, states: Sequence["ModelState"]) -> None:
        for runner in _runners_of(states):
            runner.commit()
        if new := [state for state in states if state.is_new]:
            self._start_with_media(new)
        able = [state for state in states if state.can_draft]
        # Reading every prompt can take as long as many passes of the target, and is wasted on a useless draft model.
        is_proven = self.settings.budget is not None or any(state.is_proven for state in states)
        if not is_proven:
            able = sorted(able, key=lambda state: (state.runner is None, len(state.tokens)))[:1]
        for state in able:
            if state.runner is None or state.is_full or (is_proven and state.has_only_excerpt):
                state.close()
                self._start(state, states, is_proven)
        for runner in _runners_of(states):
            runner.read_backlog()

    def _start_with_media(self, states: Sequence["ModelState"]) -> None:
        """The rows are read in one call, since each family of models has its own way to share images among them."""
        for state in states:
            state.is_new = False
        if states[0].place is None or not isinstance(self.vocabulary, SharedVocabulary):
            return
        try:
            if (call := call_with_media(self.draft_model, states[0].place[0].call)) is None:
                return
            batch = self.runner_for(self.draft_model).open(call)
            if batch.is_padded and len(call.input_ids) > 1:
                raise Unsupported("it takes no flat passes, which several rows would need")
            read_prompts(batch)
        except Exception as error:  # another family of models may fail on these inputs in any way
            logger.warning("The draft model reads only the text of the prompt: %s.", first_sentence(error))
            return
        runner = DraftRunner(batch, self.vocabulary)
        for state in states:
            assert state.place is not None
            state.draft_with(runner, runner.add(state.place[1], state.tokens, [], len(state.request.prompt)))
            state.has_media = True
        runner.commit()

    def _start(self, state: "ModelState", others: Sequence["ModelState"], whole: bool) -> None:
        """Give the text to the draft model, or only its end if the draft model's context is too short for it."""
        text, limit = self.vocabulary.spelled(state.tokens), position_limit(self.draft_model)
        text = text[-(limit // 2) :] if len(text) > limit * 2 // 3 else text
        state.has_only_excerpt = not whole and len(text) > EXCERPT_TOKENS
        text = text if whole else text[-EXCERPT_TOKENS:]
        if len(text) < 2:
            return
        try:
            runner = next((one for one in _runners_of(others) if not one.batch.is_padded), None) or self._open(
                state, text
            )
        except Unsupported as obstacle:
            logger.warning("The draft model cannot draft: %s.", obstacle)
            state.can_draft = False
            return
        key = 0 if runner.batch.is_padded else runner.batch.add(text, len(text))
        state.draft_with(runner, runner.add(key, state.tokens, text[-1:], len(state.tokens)))

    def _open(self, state: "ModelState", text: list[int]) -> DraftRunner:
        model_runner, encoded = self.runner_for(self.draft_model), state.request.encoder_inputs
        if not self.draft_model.config.is_encoder_decoder:
            encoded = state.place and encoder_states(self.draft_model, state.place[0].call, state.place[1])
        if not encoded:
            with suppress(Unsupported):
                return DraftRunner(model_runner.open_empty(), self.vocabulary)
        return DraftRunner(model_runner.open_prefilled(text[:-1], encoded, allow_flat=False), self.vocabulary)

    def next_logits(self, paths: Mapping["ModelState", list[TokenPath]]) -> dict["ModelState", DraftOutput]:
        found: dict[DraftRow, tuple[Tensor, Tensor | None]] = {}
        for runner in _runners_of(list(paths)):
            found |= runner.next_logits({state.row: own for state, own in paths.items() if state.runner is runner})
        return {state: _ModelOutput(*found[state.row], self.vocabulary) for state in paths if state.row in found}


class ModelState(DraftState):
    row: DraftRow

    def __init__(self, request: DraftRequest, drafter: ModelDrafter) -> None:
        super().__init__(request)
        self._rates = drafter.memory
        self.can_draft = request.encoder_inputs is not None or not drafter.draft_model.config.is_encoder_decoder
        self.runner: DraftRunner | None = None
        self.is_new, self.has_only_excerpt, self.has_media = True, False, False

    def draft_with(self, runner: DraftRunner, row: DraftRow) -> None:
        self.runner, self.row, self.max_depth, self.branches = runner, row, MAX_NODES, runner.batch.branches
        if self.request.sampling is not None and self.request.sampling.needs_hidden_states:
            runner.batch.capture_last_states()

    @property
    def is_proven(self) -> bool:
        """Sampled drafts are not counted by these rates, and a verifier that samples was chosen on purpose."""
        return self._rates.has_hits or self.request.sampling is not None

    @property
    def is_full(self) -> bool:
        return self.runner is not None and self.runner.is_full(self.row)

    def paths_per_step(self, budget: DraftBudget) -> int:
        return max(4, len(budget.min_probs) // 8)

    def candidates(self, path: TokenPath) -> Candidates:
        return self._rates.candidates(self.predicted.get(path, NO_TOKENS))

    def learn(self, result: VerifyResult) -> None:
        self._rates.learn(self.predicted, result.tokens)

    def close(self) -> None:
        if self.runner is not None:
            self.runner.remove(self.row)
        self.runner, self.max_depth = None, 0


@dataclass
class _ModelOutput(DraftOutput):
    logits: Tensor
    hidden_states: Tensor | None
    vocabulary: Vocabulary

    def top_k(self, count: int) -> list[TopK]:
        found = []
        for pieces, probabilities in top_k_of(self.logits, TOP):
            merged: dict[int, float] = {}
            for piece, probability in zip(pieces, probabilities, strict=True):
                if (token := self.vocabulary.to_target(piece)) is not None:
                    merged[token] = merged.get(token, 0.0) + probability
            found.append((tuple(merged), tuple(merged.values())))
        return found

    def target_logits(self) -> Tensor:
        return self.vocabulary.logits_for_target(self.logits)


def _runners_of(states: Sequence[ModelState]) -> list[DraftRunner]:
    return list(dict.fromkeys(state.runner for state in states if state.runner is not None))

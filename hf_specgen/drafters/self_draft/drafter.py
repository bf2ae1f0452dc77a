"""The model drafts for itself, through a copy of its linear layers in 4 or 8 bits."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...checkpoints import Contents
from ...core.draft_budget import Candidates
from ...core.protocols import DraftRequest, VerifyResult
from ...core.top_k import NO_TOKENS, TopK, top_k_of
from ...core.tree import MAX_NODES, TokenPath, Tree
from ...hf.generate_call import Call
from ...kernels.low_bit import Channels
from ...runner import Batch, ModelRunner
from ...runner.batch import Nodes
from ...runner.flat_batch import FlatBatch
from ...runner.probe import relative_errors, sample_tokens
from ..base import DraftOutput, DraftState, Settings
from ..cascade import CascadeDrafter
from ..cascade.estimates import Reliability
from ..retrieval.drafter import saved_tables, tables_for
from .calibration import measure_channels
from .low_bit_copy import LowBitCopy, NoRoomError, name_of
from .shared_cache import SharedCacheRunner
from .skeleton import linear_layers

logger = logging.getLogger(__name__)
CHANNELS = "channels"
FUSED_ERROR = 0.1  # of the logits: less than 4 bits cause, and more than rounding in another order does
_draft_models: WeakKeyDictionary[Batch, Any] = WeakKeyDictionary()  # for each open batch of a target


class SelfDrafter(CascadeDrafter):
    """After QSpec (arXiv 2410.11305) and ML-SpecQD (arXiv 2503.13565). Lossless.

    The copy reads the target's keys and values, so it needs no prefill and its errors do not add up along the text.
    """

    prior = Reliability(sharpness=3.0, retrieval=1.0, first_choice=0.92)

    def __init__(
        self, model: Any, settings: Settings, saved: Contents | None = None, bits: int = 4, **retrieval: Any
    ) -> None:
        self.check_options(bits, **retrieval)
        if getattr(model, "is_quantized", False) or not linear_layers(model):
            raise ValueError(
                f"This {type(model).__name__} is quantised already, or has no linear layers that can be: "
                "use the source 'retrieval', or a smaller model."
            )
        self.bits = bits
        self._channels = {name: Channels(*one.float()) for name, one in saved.under(CHANNELS).items()} if saved else {}
        self._copy: LowBitCopy | None = None
        super().__init__(model, settings, tables_for(saved, **{"retrieval": True, **retrieval}))

    @staticmethod
    def check_options(bits: int = 4, retrieval: bool = True, capacity: int | None = None) -> None:
        if type(bits) is not int or bits not in (4, 8):
            raise ValueError(f"`bits` must be 4 or 8, not {bits!r}.")
        tables_for(None, retrieval, capacity)

    def check_room(self, model: Any) -> None:
        LowBitCopy.of(model, self.bits, self.settings.kernels).check_room(model)

    @property
    def nbytes(self) -> int:
        """The memory that the copy takes now."""
        return 0 if self._copy is None else self._copy.nbytes

    def prepare(self, model: Any) -> None:
        self.check_room(model)
        super().prepare(model)
        if (runner := self.runner_for(model)).warm_up(timed=False) is None:
            self._draft_model(runner, fused=runner.supports(FlatBatch))

    def open_batch(self, runner: ModelRunner, call: Call | None) -> Batch:
        batch = super().open_batch(runner, call)
        try:
            _draft_models[batch] = self._draft_model(runner, fused=isinstance(batch, FlatBatch))
        except NoRoomError as error:  # after `release`, the memory may have gone to other uses
            logger.warning("%s Until then, only retrieval drafts.", str(error))
        return batch

    def _draft_model(self, runner: ModelRunner, fused: bool) -> Any:
        """The copy as a model, brought up to date."""
        model = runner.model
        copy = self._copy = LowBitCopy.of(model, self.bits, self.settings.kernels)
        with copy.lock:
            if copy.channels is None:
                copy.channels = self._channels or _calibrated(runner)
            self._channels, layers = copy.channels, copy.follow(model)
            draft_model = copy.model_for_drafts(model, layers)
            if not (fused and runner.has_cpu_kernels):
                return draft_model
            from .fused_layer import fuse_layers  # it imports Numba

            fused_model, digest = copy.model_for_drafts(model, layers), runner.code.digest
            if copy.fuses.get(digest) is False or not fuse_layers(fused_model):
                return draft_model
            if digest not in copy.fuses:
                copy.fuses[digest] = _agree(runner, fused_model, draft_model)
            return fused_model if copy.fuses[digest] else draft_model

    def relative_cost(self, model: Any) -> float:
        """The time of a step of the copy, over that of a pass of the model."""
        runner = self.runner_for(model)
        fused = runner.supports(FlatBatch)
        draft_model, work = self._draft_model(runner, fused), {0: Nodes.all(Tree.chain(sample_tokens(model, 1)))}
        with runner.made_up_batch() as batch:
            seconds: dict[Any, list[float]] = {batch.view_of(draft_model): [], batch.model: []}
            for view in [*seconds] * 3:
                start = perf_counter()
                batch.run_drafts(view, work).logits.sum().item()
                seconds[view].append(perf_counter() - start)
        draft, target = map(min, seconds.values())
        return draft / target

    def begin(self, request: DraftRequest) -> "SelfState":
        return SelfState(request)

    def catch_up(self, states: Sequence["SelfState"]) -> None:
        runner = next((state.runner for state in states if state.runner is not None), None)
        for state in states:
            if state.runner is None and state.place is not None and (batch := state.place[0]) in _draft_models:
                runner = state.runner = runner or SharedCacheRunner(batch, _draft_models[batch])
                state.max_depth, state.branches = MAX_NODES, batch.branches
        if runner is not None:
            runner.end_round()

    def next_logits(self, paths: Mapping["SelfState", list[TokenPath]]) -> dict["SelfState", DraftOutput]:
        keys = {state: state.place[1] for state in paths if state.place is not None}
        runner = next(iter(paths)).runner
        assert runner is not None
        logits = runner.next_logits({keys[state]: (state.tokens[-1], own) for state, own in paths.items()})
        return {state: _Output(logits[key]) for state, key in keys.items()}

    def contents(self) -> Contents:
        """The copy itself is not saved, since it can be made again from the model and these statistics."""
        tensors = {f"{CHANNELS}.{name}": torch.stack(one) for name, one in self._channels.items()}
        options = {"bits": self.bits, "retrieval": self._loaded_tables is not None}
        return Contents("self", tensors | saved_tables(self.learned[1]), options)

    def release(self) -> None:
        super().release()
        if self._copy is not None:
            self._copy.release()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_copy": None}  # it is found or made again for the next call's model


class SelfState(DraftState):
    def __init__(self, request: DraftRequest) -> None:
        super().__init__(request)
        self.runner: SharedCacheRunner | None = None

    def candidates(self, path: TokenPath) -> Candidates:
        return zip(*self.predicted.get(path, NO_TOKENS), strict=True)

    def learn(self, result: VerifyResult) -> None:
        """The cascade does."""


@dataclass
class _Output(DraftOutput):
    logits: Tensor
    hidden_states: Tensor | None = None

    def top_k(self, count: int) -> list[TopK]:
        return top_k_of(self.logits, count)

    def target_logits(self) -> Tensor:
        return self.logits


def _calibrated(runner: ModelRunner) -> dict[str, Channels]:
    if runner.model.config.is_encoder_decoder:  # it has no text to read without real inputs
        return {}
    with runner.made_up_batch() as batch:
        channels = measure_channels(runner.model, batch, linear_layers(runner.model))
    return {name_of(path): one for path, one in channels.items()}


def _agree(runner: ModelRunner, fused_model: Any, draft_model: Any) -> bool:
    with runner.made_up_batch() as batch:
        work = {0: Nodes.all(Tree.chain(sample_tokens(runner.model, 8)[2:]))}
        try:
            found, expected = (
                batch.run_drafts(batch.view_of(one), work).logits.float() for one in (fused_model, draft_model)
            )
        except (RuntimeError, TypeError, LookupError, ValueError):  # its layers take or return other things
            return False
    return bool(relative_errors(found, expected).median() < FUSED_ERROR)

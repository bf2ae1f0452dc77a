"""Emitting tokens: the user's processors, stopping criteria and streamer, called as plain decoding does."""

import copy
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import torch
import transformers
from torch import Tensor

from ..hf.generate_call import Call
from ..utils.machine import send

# These only reshape the scores that they are given, so they suit a drafter's too.
_WARPERS = tuple(
    getattr(transformers, f"{name}LogitsWarper")
    for name in "Epsilon Eta MinP Temperature TopH TopK TopP Typical".split()
)
# These keep no state and treat all rows alike, so they can be given one row at a time.
_ROW_BY_ROW = _WARPERS + tuple(
    getattr(transformers, name)
    for name in """
    EosTokenCriteria MaxLengthCriteria StopStringCriteria ExponentialDecayLengthPenalty ForcedBOSTokenLogitsProcessor
    ForcedEOSTokenLogitsProcessor InfNanRemoveLogitsProcessor LogitNormalization MinLengthLogitsProcessor
    MinNewTokensLengthLogitsProcessor NoBadWordsLogitsProcessor NoRepeatNGramLogitsProcessor
    RepetitionPenaltyLogitsProcessor SequenceBiasLogitsProcessor SuppressTokensAtBeginLogitsProcessor
    SuppressTokensLogitsProcessor
    """.split()
)


class Sampler:
    """Rows that gain one token each per step. Every step is one step of the plain loop."""

    def __init__(self, call: Call, rows: Sequence[int]) -> None:
        self.rows = list(rows)
        self._ids = call.input_ids[self.rows]
        self._unsent: list[list[int]] = []  # steps that nothing on the device has needed yet
        self.length = self._ids.shape[1]
        self.running = [True] * len(self.rows)
        self.written = [0] * len(self.rows)  # new tokens of each row, without padding
        self.scores: tuple[Tensor, ...] | None = () if call.returns("scores") else None
        self.logits: tuple[Tensor, ...] | None = () if call.returns("logits") else None
        self._call, self._padding = call, call.padding_token
        self._processors = call.processors
        if len(self.rows) < len(call.input_ids):
            self._processors = transformers.LogitsProcessorList(_for_rows(one, self.rows) for one in call.processors)
        # Whether each token is simply the one with the highest logit, and no one is owed the scores.
        self.takes_best = not (call.config.do_sample or call.processors) and self.scores is self.logits is None
        self._simple_stops = _simple_stops(call.criteria)

    @property
    def ids(self) -> Tensor:
        if self._unsent:
            steps, self._unsent = send(self._unsent, self._ids.device), []
            self._ids = torch.cat([self._ids, steps.T], dim=-1)
        return self._ids

    @property
    def finished(self) -> bool:
        return not any(self.running)

    def pads(self, member: int) -> bool:
        """Whether this row has ended, and only gets padding while the others go on."""
        return self._padding is not None and not self.running[member]

    @property
    def can_look_ahead(self) -> bool:
        return len(self.rows) == 1 and all(type(one) in _ROW_BY_ROW for one in self._processors)

    def look_ahead(self, logits: Tensor, tokens: Sequence[int]) -> Tensor:
        """The scores that the lone row would have after these further tokens."""
        ids = torch.cat([self.ids, self.ids.new_tensor([tokens])], dim=-1)
        return self._processors(ids, self._own(logits))

    def process(self, logits: Tensor) -> Tensor:
        """The scores of the next step. Processors may keep state: call this, or `process_in_two`, once per step."""
        logits = self._own(logits)
        return self._recorded(self._processors(self.ids, logits), logits)

    def process_in_two(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Those scores, and first what they were before the final warpers: what is ruled out there is banned."""
        logits, cut = self._own(logits), len(self._processors) - len(final_warpers(self._processors))
        before, warp = (
            transformers.LogitsProcessorList(one) for one in (self._processors[:cut], self._processors[cut:])
        )
        unwarped = before(self.ids, logits)
        return unwarped, self._recorded(warp(self.ids, unwarped), logits)

    def _own(self, logits: Tensor) -> Tensor:
        return logits.to(copy=True, dtype=torch.float32, device=self._ids.device)

    def _recorded(self, scores: Tensor, logits: Tensor) -> Tensor:
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        return scores

    def draw(self, scores: Tensor) -> list[int]:
        if self._call.config.do_sample:
            return torch.multinomial(scores.softmax(dim=-1), num_samples=1)[:, 0].tolist()
        return scores.argmax(dim=-1).tolist()

    def emit(self, tokens: Sequence[int]) -> list[int]:
        """Finish the step. Returns the tokens as appended: rows that have ended get padding."""
        appended: list[Any] = [self._padding if self.pads(member) else token for member, token in enumerate(tokens)]
        self.written = [count + (not self.pads(member)) for member, count in enumerate(self.written)]
        self._unsent.append(appended)
        self.length += 1
        if self._simple_stops is not None and self.length < self._simple_stops[1]:
            stops = [token in self._simple_stops[0] for token in appended]
        else:
            stops = self._call.criteria(self.ids, self.scores).tolist()
        self.running = [running and not stop for running, stop in zip(self.running, stops, strict=True)]
        if self._call.streamer is not None:
            self._call.streamer.put(torch.tensor(appended, device="cpu"))
        return appended


def _simple_stops(criteria: Sequence[Any]) -> tuple[set[int], int] | None:
    """The end tokens, and a length below which nothing else matters: then no step need ask the device."""
    ends, lengths = set(), [sys.maxsize]
    for criterion in criteria:
        if type(criterion) is transformers.EosTokenCriteria:
            ends.update(criterion.eos_token_id.flatten().tolist())
        elif type(criterion) is transformers.MaxLengthCriteria:
            lengths += [criterion.max_length, criterion.max_position_embeddings or sys.maxsize]
        else:
            return None
    return ends, min(lengths)


def final_warpers(processors: Sequence[Any]) -> list[Any]:
    kinds = (*_WARPERS, transformers.LogitNormalization)
    return list(takewhile(lambda one: type(one) in kinds, reversed(processors)))[::-1]


def warpers_among(processors: Sequence[Any]) -> Callable[[Tensor], Tensor]:
    return partial(transformers.LogitsProcessorList(one for one in processors if type(one) in _WARPERS), None)


def _for_rows(processor: Any, rows: list[int]) -> Any:
    """The repetition penalty knows how much padding each row has."""
    if isinstance(lengths := getattr(processor, "prompt_ignore_length", None), Tensor):
        processor = copy.copy(processor)
        processor.prompt_ignore_length = lengths[rows]
    return processor


def form_cohorts(call: Call, rows_can_part: bool) -> list[Sampler]:
    """One cohort per row, unless something needs the whole batch in step."""
    rows = range(len(call.input_ids))
    apart = (
        rows_can_part
        and call.streamer is None
        and not any(call.returns(name) for name in ("scores", "logits", "hidden_states"))
        and all(type(part) in _ROW_BY_ROW for part in (*call.processors, *call.criteria))
        # Without an end token there is no padding: a row that meets a stop string goes on writing.
        and (call.padding_token is not None or len(call.criteria) == 1)
    )
    return [Sampler(call, [row]) for row in rows] if apart else [Sampler(call, rows)]


def join_sequences(cohorts: Sequence[Sampler], padding: int | None) -> Tensor:
    length = max(cohort.ids.shape[1] for cohort in cohorts)
    pad = torch.nn.functional.pad
    return torch.cat([pad(cohort.ids, (0, length - cohort.ids.shape[1]), value=padding) for cohort in cohorts])

"""The rows of one `generate` call as sequences of an engine, and their tokens as the call's result."""

from typing import Any

import torch
from torch import Generator, Tensor
from transformers import MaxLengthCriteria, StoppingCriteriaList

from ..core.protocols import Verifier
from ..core.stats import Round
from ..core.suffix_array import SuffixArray
from ..engine import Engine, Sampler, Sequence
from ..grammars import Grammars, splits_by_row
from ..hf.config import position_limit
from ..hf.generate_call import Call
from ..hf.processors import is_row_wise


class Rows:
    """Wherever possible, each row advances at its own pace, with a sampler of its own.

    A streamer or a custom stopping criterion still expects one column of the whole batch at a time. It gets each
    column as soon as the slowest row has reached it. If a criterion then stops a row that has run ahead, that
    row's further tokens are dropped.
    """

    def __init__(self, call: Call, engine: Engine, verifier: Verifier, predictions: list[SuffixArray | None]) -> None:
        self._call, self._engine, rows = call, engine, len(call.input_ids)
        self._grammars = Grammars(call)
        # Without padding, a row that meets a stop string goes on writing until all have, so it cannot stop by itself.
        is_own = is_row_wise if call.padding_token is not None else lambda one: type(one) is MaxLengthCriteria
        own = [one for one in call.criteria if is_own(one)]
        self._late_criteria = StoppingCriteriaList(one for one in call.criteria if not is_own(one))
        self.in_step = (engine.batch.in_step or self._reason_for_step(own)) if rows > 1 else None
        self._apart = rows > 1 and self.in_step is None
        samplers = self._own_samplers(own) if self._apart else [self._shared_sampler()] * rows
        constraints = self._grammars.constraints(samplers[0])
        self.sequences = [
            Sequence(
                prompt,
                samplers[row],
                verifier,
                call.max_depth,
                call.encoder_inputs(row),
                predictions[row],
                constraints[row],
            )
            for row, prompt in enumerate(call.prompts())
        ]
        for group in [[one] for one in self.sequences] if self._apart else [self.sequences]:
            engine.add(*group)
        self._ids, self._columns, self._running = call.input_ids, 0, [True] * rows

    def _reason_for_step(self, own_criteria: list[Any]) -> str | None:
        call = self._call
        if returned := [name for name in ("scores", "logits", "hidden_states") if call.returns(name)]:
            return f"`output_{returned[0]}` returns one tensor for each step of the whole batch"
        if shared := [one for one in call.processors if not splits_by_row(one)]:
            name = getattr(shared[0], "__name__", type(shared[0]).__name__)
            return f"the logits processor {name} may keep state or tell rows by their index"
        can_overrun = call.max_length > position_limit(call.model) + 1
        if self._late_criteria and (can_overrun or StoppingCriteriaList(own_criteria).max_length is None):
            return "only a stopping criterion keeps the rows within the model's positions"
        return None

    def _shared_sampler(self) -> Sampler:
        """It takes PyTorch's global random numbers, in the order in which plain sampling does."""
        call = self._call
        return Sampler(
            call.input_ids,
            call.criteria,
            self._grammars.processors,
            do_sample=call.config.do_sample,
            padding=call.padding_token,
            streamer=call.streamer,
            returns=[name for name in ("scores", "logits") if call.returns(name)],
        )

    def _own_samplers(self, criteria: list[Any]) -> list[Sampler]:
        """Each has a generator of its own, so a row's tokens do not depend on how far the others have come."""
        call, device = self._call, self._call.input_ids.device
        generators: list[Generator | None] = [None] * len(call.input_ids)
        if call.config.do_sample:
            seeds = torch.randint(2**62, (len(generators),), device=device).tolist()
            generators = [Generator(device).manual_seed(seed) for seed in seeds]
        return [
            Sampler(
                call.input_ids[row, None],
                criteria,
                self._grammars.processors_of(row),
                do_sample=call.config.do_sample,
                generator=generator,
            )
            for row, generator in enumerate(generators)
        ]

    def run(self) -> list[Round]:
        """Step the engine until all rows have ended, or one has failed. Returns the passes that gave tokens."""
        rounds = []
        has_columns = self._apart and (self._call.streamer is not None or bool(self._late_criteria))
        try:
            while not self._engine.is_idle:
                if (new := self._engine.step()).tokens:
                    rounds.append(new)
                if errors := [one.error for one in self.sequences if one.error is not None]:
                    raise errors[0]
                while has_columns and self._has_next_column():
                    self._finish_column()
        except BaseException:
            if has_columns:  # the caller may go on from its cache, which must not be ahead of what it has seen
                self._cut(self.sequences)
            raise
        return self._without_dropped_tokens(rounds)

    def _has_next_column(self) -> bool:
        return any(self._running) and all(one.finished or len(one.tokens) > self._columns for one in self.sequences)

    def _finish_column(self) -> None:
        call, at = self._call, self._columns
        column = torch.tensor(
            [one.tokens[at] if at < len(one.tokens) else call.padding_token for one in self.sequences]
        )
        stops, self._columns = [False] * len(column), at + 1
        if self._late_criteria:
            self._ids = torch.cat([self._ids, column[:, None].to(self._ids)], dim=-1)
            stops = self._late_criteria(self._ids, None).tolist()
        self._running = [
            running and not stop and not (one.finished and len(one.tokens) <= self._columns)
            for one, running, stop in zip(self.sequences, self._running, stops, strict=True)
        ]
        if call.padding_token is not None or not any(self._running):
            self._cut([one for one, running in zip(self.sequences, self._running, strict=True) if not running])
        if call.streamer is not None:
            call.streamer.put(column)

    def _cut(self, sequences: list[Sequence]) -> None:
        """End these rows at the newest column."""
        self._engine.abort(*(one for one in sequences if not one.finished))
        for sequence in sequences:
            del sequence.tokens[self._columns :]
            self._engine.batch.rewind(sequence.key, max(self._columns, 1))

    def result(self) -> Tensor:
        ids, longest = self._call.input_ids, max(len(one.tokens) for one in self.sequences)
        padding: Any = self._call.padding_token
        new = [one.tokens + [padding] * (longest - len(one.tokens)) for one in self.sequences]
        return torch.cat([ids, torch.tensor(new, device=ids.device)], dim=-1)

    def _without_dropped_tokens(self, rounds: list[Round]) -> list[Round]:
        left, kept = [len(one.tokens) for one in self.sequences], []
        for one in rounds:
            counts = {row: min(len(tokens), left[row]) for row, tokens in one.tokens.items() if left[row]}
            paths, tokens = (
                {row: own[row][:count] for row, count in counts.items()} for own in (one.paths, one.tokens)
            )
            kept.append(Round({row: one.trees[row] for row in counts}, paths, tokens, one.waits))
            for row, count in counts.items():
                left[row] -= count
        return kept

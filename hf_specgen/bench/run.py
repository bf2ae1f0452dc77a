"""Runs every method on every prompt, in turns, so that a slow spell of the machine hits them all."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

from huggingface_hub.utils import tqdm

from ..grammars import GrammarLogitsProcessor
from ..hf.chat import encode, generate_arguments
from .measure import Measurement, measure
from .methods import PLAIN, Method
from .prompts import BUILT_IN, Question, read_questions

logger = logging.getLogger(__name__)
MIXED = "mixed"
WARM_UP_PROMPT = "Name three rivers, and say where each one flows."


@dataclass(frozen=True)
class Record:
    """One call of one method."""

    method: str
    category: str
    questions: list[str]
    turn: int
    prompt_tokens: int
    tokens: int
    passes: int
    first_token_seconds: float
    seconds: float
    peak_bytes: int | None
    equal: list[bool]  # for each row, whether the answer is that of plain decoding
    logit_gaps: list[float]  # for each greedy answer that is not, how near the tie was
    layer_passes: int = 0
    early_agreed: int = 0
    early_compared: int = 0
    drawn_positions: int = 0  # where a lossless rule judged sampled drafts
    accepted_positions: int = 0
    optimal_positions: float = 0.0  # how many the best possible rule would be expected to accept
    row_passes: int = 0  # pairs of a row and a pass that gave it tokens; 0 if that is the same as `passes`
    prefill_tokens: int = 0  # emitted while the prompts of other rows were still being read
    hits: int = 0  # drafts that a drafter in an actor had made ahead
    misses: int = 0
    waiting_seconds: float = 0.0


@dataclass(frozen=True)
class Workload:
    model: Any
    tokenizer: Any
    max_new_tokens: int
    temperature: float = 0.0
    seed: int = 0
    batch_size: int = 1
    prompt_tokens: int = 0  # shorter prompts are lengthened to this

    def warm_up(self, method_arguments: dict[str, Any]) -> None:
        rows = [encode(self.tokenizer, [WARM_UP_PROMPT], raw=True)] * self.batch_size
        self.model.generate(
            **generate_arguments(self.model, self.tokenizer, rows, 8, self.temperature), **method_arguments
        )

    def longest_text(self, questions: Sequence[Question]) -> int:
        """At most, in tokens. It refuses a prompt that does not fit the model."""
        lengths = []
        for question in questions:
            first = self._arguments([list(question.turns[:1])])["input_ids"].shape[1]
            later = sum(len(encode(self.tokenizer, [turn])) for turn in question.turns[1:])
            lengths.append(first + later + 2 * self.max_new_tokens * len(question.turns))  # answers are encoded anew
        return max(lengths)

    def run(self, questions: Sequence[Question], methods: Sequence[Method]) -> Iterator[list[Record]]:
        """Yields the records of all methods for one call at a time."""
        batches = [questions[first : first + self.batch_size] for first in range(0, len(questions), self.batch_size)]
        turns = [min(len(question.turns) for question in batch) for batch in batches]
        calls = 0
        with tqdm(total=sum(turns) * len(methods), unit="call") as bar:
            for batch, count in zip(batches, turns, strict=True):
                histories: list[list[str]] = [[] for _ in batch]
                for turn in range(count):
                    for history, question in zip(histories, batch, strict=True):
                        history.append(question.turns[turn])
                    arguments, results = self._arguments(histories) | self._grammar(batch), {}
                    for method in islice(cycle(methods), calls, calls + len(methods)):  # each goes first in turn
                        bar.set_description(method.name)
                        results[method.name] = self._measure(method, arguments, self.seed + calls)
                        bar.update()
                    calls += 1
                    for history, answer in zip(histories, results[PLAIN].answers, strict=True):
                        history.append(self.tokenizer.decode(answer, skip_special_tokens=True))
                    yield [
                        self._record(method, results, batch, turn, arguments["input_ids"].shape[1])
                        for method in methods
                    ]

    def _measure(self, method: Method, arguments: dict[str, Any], seed: int) -> Measurement:
        if method.peer is not None:
            return method.peer.measure(arguments, seed)
        return measure(self.model, arguments | method.arguments, seed, watch_logits=method.name == PLAIN)

    def _arguments(self, histories: list[list[str]]) -> dict[str, Any]:
        rows = [self._encode(history) for history in histories]
        return generate_arguments(self.model, self.tokenizer, rows, self.max_new_tokens, self.temperature)

    def _grammar(self, batch: Sequence[Question]) -> dict[str, Any]:
        """A processor holds all rows to one schema, so a batch with several runs without any."""
        schema, *others = {question.json_schema for question in batch}
        if schema is None or others:
            return {}
        try:
            ends = self.model.generation_config.eos_token_id
            return {"logits_processor": [GrammarLogitsProcessor(self.tokenizer, json_schema=schema, eos_token_id=ends)]}
        except (ImportError, TypeError, ValueError) as error:
            logger.warning("Question %s runs without its schema. %s", batch[0].identifier, error)
            return {}

    def _encode(self, history: list[str]) -> list[int]:
        tokens = encode(self.tokenizer, history)
        if (missing := self.prompt_tokens - len(tokens)) <= 0:
            return tokens
        text = "\n\n".join(question.turns[0] for question in read_questions(BUILT_IN))
        filler = islice(cycle(self.tokenizer.encode(text, add_special_tokens=False, verbose=False)), missing)
        return encode(self.tokenizer, [f"{self.tokenizer.decode(list(filler))}\n\n{history[0]}", *history[1:]])

    def _record(
        self, method: Method, results: dict[str, Any], batch: Sequence[Question], turn: int, prompt_tokens: int
    ) -> Record:
        plain, own = results[PLAIN], results[method.name]
        categories = {question.category for question in batch}
        gaps = [] if self.temperature else [plain.gap_to(row, answer) for row, answer in enumerate(own.answers)]
        drawn, accepted, optimal = method.audit.take() if method.audit else (0, 0, 0.0)
        return Record(
            method=method.name,
            category=categories.pop() if len(categories) == 1 else MIXED,
            questions=[question.identifier for question in batch],
            turn=turn + 1,
            prompt_tokens=prompt_tokens,
            tokens=own.tokens,
            passes=own.passes,
            first_token_seconds=own.first_token_seconds,
            seconds=own.seconds,
            peak_bytes=own.peak_bytes and own.peak_bytes - method.foreign_bytes,
            equal=[ours == theirs for ours, theirs in zip(own.answers, plain.answers, strict=True)],
            logit_gaps=[gap for gap in gaps if gap is not None],
            layer_passes=own.layer_passes,
            early_agreed=own.early_agreed,
            early_compared=own.early_compared,
            hits=own.waits.hits,
            misses=own.waits.misses,
            waiting_seconds=own.waits.seconds,
            drawn_positions=drawn,
            accepted_positions=accepted,
            optimal_positions=optimal,
            row_passes=own.row_passes,
            prefill_tokens=own.prefill_tokens,
        )

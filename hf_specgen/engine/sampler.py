"""Emits tokens through the user's processors, stopping criteria and streamer, calling each as plain decoding does."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Generator, Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from ..hf.processors import end_tokens, final_warpers, host_checked_length, is_row_wise, warp_of
from ..utils.machine import send
from .noise import Noise


class Sampler:
    """It has one row, unless several must advance in step. Each of its steps is one step of the plain loop."""

    def __init__(
        self,
        input_ids: Tensor,
        criteria: Sequence[Any],
        processors: Sequence[Any] = (),
        *,
        do_sample: bool = False,
        generator: Generator | None = None,
        padding: int | None = None,
        streamer: Any = None,
        returns: Collection[str] = (),
    ) -> None:
        """
        Args:
            input_ids: [rows, tokens], as the processors and criteria are to see the prompts.
            criteria: Stopping criteria, among which is a `MaxLengthCriteria`.
            generator: On the device of `input_ids`. None is PyTorch's global generator.
            padding: What a row gets after it has ended, while others go on. With None it goes on writing.
            returns: Which of "scores" and "logits" to keep for each step.
        """
        self._criteria, self.processors = StoppingCriteriaList(criteria), LogitsProcessorList(processors)
        if self._criteria.max_length is None:
            raise ValueError("A sequence needs an end: add a `MaxLengthCriteria` to its criteria.")
        self.do_sample, self.generator, self.padding, self._streamer = do_sample, generator, padding, streamer
        self._ids, self.length, self.max_length = input_ids, input_ids.shape[1], self._criteria.max_length
        self._unsent: list[list[int]] = []  # steps that nothing on the device has needed yet
        self._running = [True] * len(input_ids)
        self.written = [0] * len(input_ids)  # new tokens of each row, without padding
        self.scores: tuple[Tensor, ...] | None = () if "scores" in returns else None
        self.logits: tuple[Tensor, ...] | None = () if "logits" in returns else None
        self.takes_argmax = not (do_sample or processors or self.keeps_scores)  # so the scores need not be computed
        self.end_tokens, self._host_checked_length = end_tokens(criteria), host_checked_length(criteria)
        # A criterion of the user's could draw random numbers between two tokens.
        is_plain = do_sample and not self.keeps_scores and all(map(is_row_wise, criteria))
        self.warp = warp_of(processors) if is_plain else None  # set if the device can sample its tokens
        self._noise = Noise(generator, input_ids.device)

    def runs_on(self, device: torch.device) -> bool:
        """Whether this device can choose its tokens inside a pass."""
        return len(self._running) == 1 and (self.takes_argmax or (self.warp is not None and self._ids.device == device))

    def draw_noise(self, rows: Tensor) -> None:
        """Fills each row with the noise for one further token. `end_round` hands back what was not used."""
        self._noise.draw(rows)

    def end_round(self) -> None:
        self._noise.hand_back()

    @property
    def ids(self) -> Tensor:
        if self._unsent:
            steps, self._unsent = send(self._unsent, self._ids.device), []
            self._ids = torch.cat([self._ids, steps.T], dim=-1)
        return self._ids

    @property
    def finished(self) -> bool:
        return not any(self._running)

    @property
    def keeps_scores(self) -> bool:
        return self.scores is not None or self.logits is not None

    def is_padding(self, member: int) -> bool:
        """Whether this row has ended, and only gets padding while the others go on."""
        return self.padding is not None and not self._running[member]

    @property
    def can_look_ahead(self) -> bool:
        return len(self._running) == 1 and all(map(is_row_wise, self.processors))

    def look_ahead(self, logits: Tensor, tokens: Sequence[int], warped: bool = True) -> Tensor:
        """The scores that the one row would have after these further tokens."""
        ids = torch.cat([self.ids, self.ids.new_tensor([tokens])], dim=-1)
        cut = len(self.processors) - (0 if warped else len(final_warpers(self.processors)))
        return LogitsProcessorList(self.processors[:cut])(ids, self._own(logits))

    def process(self, logits: Tensor) -> Tensor:
        """The scores of the next step. Processors may keep state: call this, or `process_in_two`, once per step."""
        logits = self._own(logits)
        return self._recorded(self.processors(self.ids, logits), logits)

    def process_in_two(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The scores before the final warpers, which show what is banned, and the scores after them."""
        logits, cut = self._own(logits), len(self.processors) - len(final_warpers(self.processors))
        unwarped = LogitsProcessorList(self.processors[:cut])(self.ids, logits)
        return unwarped, self._recorded(LogitsProcessorList(self.processors[cut:])(self.ids, unwarped), logits)

    def _own(self, logits: Tensor) -> Tensor:
        return logits.to(copy=True, dtype=torch.float32, device=self._ids.device)

    def _recorded(self, scores: Tensor, logits: Tensor) -> Tensor:
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        return scores

    def sample(self, scores: Tensor) -> list[int]:
        if self.do_sample:
            self._noise.hand_back()
            return torch.multinomial(scores.softmax(dim=-1), 1, generator=self.generator)[:, 0].tolist()
        return scores.argmax(dim=-1).tolist()

    def emit(self, tokens: Sequence[int]) -> list[int]:
        """Finish the step. Returns the tokens as they were appended: rows that have ended get padding."""
        appended: list[Any] = [self.padding if self.is_padding(row) else token for row, token in enumerate(tokens)]
        self.written = [count + (not self.is_padding(row)) for row, count in enumerate(self.written)]
        self._unsent.append(appended)
        self.length += 1
        self._noise.used += 1
        if self.length < self._host_checked_length:
            stops = [token in self.end_tokens for token in appended]
        else:
            stops = self._criteria(self.ids, self.scores).tolist()
        self._running = [running and not stop for running, stop in zip(self._running, stops, strict=True)]
        if self._streamer is not None:
            self._streamer.put(torch.tensor(appended, device="cpu"))
        return appended

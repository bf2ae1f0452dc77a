"""Turns one answer's tokens into what the client sees."""

from collections.abc import Collection, Sequence
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..api.batcher import Request
from ..api.logprobs import LogprobRecorder
from .detokenizer import Detokenizer
from .parsing import Parser
from .protocol import Delta, Usage

LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}


class Choice:
    def __init__(
        self,
        index: int,
        request: Request,
        tokenizer: Any,
        *,
        end_tokens: Collection[int],
        stops: Sequence[str],
        parser: Parser,
        recorder: LogprobRecorder | None,
        continues_prompt: bool,
        echo: str = "",
    ) -> None:
        self.index, self.request, self._tokenizer = index, request, tokenizer
        self._end_tokens, self._stops, self._parser, self._recorder = end_tokens, stops, parser, recorder
        self._decoder = Detokenizer(tokenizer, request.prompt if continues_prompt else (), parser.reads_special_tokens)
        self._echo, self._count = echo, 0
        self._held: str | None = ""  # text that may be the start of a stop string; None once one has come
        self._has_stopped = False

    def take(self) -> Delta:
        """All since the last time. At a stop string it cancels the request, and ignores its further tokens."""
        request, first, text = self.request, self._count, ""
        while not self._has_stopped and self._count < len(request.tokens):
            text += self._read(request.tokens[self._count])
            self._count += 1
        request.is_cancelled |= self._has_stopped
        delta, self._echo = Delta(self.index, self._echo), ""
        if request.is_finished:
            text += "" if self._held is None else self._held + self._decoder.rest()
        self._parser.feed(text, delta, request.is_finished)
        if self._recorder is not None:
            recorded = self._recorder.of(request.tokens)[first : self._count]
            delta.logprobs = [
                self._logprob(token, one.chosen) | {"top_logprobs": [self._logprob(*pair) for pair in one.top]}
                for token, one in zip(request.tokens[first:], recorded, strict=False)
                if token not in self._end_tokens
            ]
        if request.is_finished:
            delta.finish_reason = "length" if not self._has_stopped else "tool_calls" if self._parser.calls else "stop"
            stats = request.stats
            predicted = stats.accepted_prediction_tokens, stats.rejected_prediction_tokens
            delta.usage = Usage(len(request.prompt), request.cached_tokens, self._count, stats.accepted, *predicted)
        return delta

    def _read(self, token: int) -> str:
        """The text that is now safe to send."""
        if token in self._end_tokens:
            self._has_stopped = True
            return ""
        text = (self._held or "") + self._decoder.add(token)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self._has_stopped, self._held = True, None
            return text[: min(found)]
        safe = next(
            (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops)), len(text)
        )
        self._held = text[safe:]
        return text[:safe]

    def _logprob(self, token: int, logprob: float) -> dict[str, Any]:
        name = self._tokenizer.convert_ids_to_tokens(token) or ""
        text = self._tokenizer.decode([token])
        if name.startswith("▁"):
            text = name.replace("▁", " ")
        data = list(text.encode())
        if "\ufffd" in text:  # a part of a character
            data = [int(name[3:5], 16)] if name.startswith("<0x") else [_BYTES.get(one, 63) for one in name]
        return {"token": text, "logprob": logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB, "bytes": data}

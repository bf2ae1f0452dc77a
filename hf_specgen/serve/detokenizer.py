"""Turns tokens into text as they arrive."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

CONTEXTS = range(4, 36)  # tokens before the text that are tried, to find some that start with a whole character


class Detokenizer:
    def __init__(self, tokenizer: Any, before: Sequence[int], keeps_special_tokens: bool) -> None:
        """It needs the tokens `before` a text that continues them, since a decoder drops the space at a start."""
        self._tokenizer, self._skips = tokenizer.backend_tokenizer, not keeps_special_tokens
        self._pending: list[int] = []  # the bytes of an unfinished character
        contexts = (list(before[-count:]) for count in CONTEXTS)
        self._start(next((own for own in contexts if not self._decode(own).startswith("\ufffd")), []))

    def add(self, token: int) -> str:
        self._pending.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # with byte fallback, one invalid byte changes how the bytes before it are decoded
            text = self.rest()
            self._start([token])
        if text is not None:
            self._pending = []
        return text or ""

    def rest(self) -> str:
        return self._decode(self._pending)

    def _start(self, context: list[int]) -> None:
        self._stream = DecodeStream(skip_special_tokens=self._skips)
        self._stream.step(self._tokenizer, context)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=self._skips)

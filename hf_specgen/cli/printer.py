"""Streams an answer to the standard output."""

import sys
from time import perf_counter

from torch import Tensor
from transformers import TextStreamer

# A terminal would obey these instead of showing them.
_CONTROL_CHARACTERS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


class Printer(TextStreamer):
    started = 0.0  # when the prompt arrived, which is after any probing and timing

    def put(self, value: Tensor) -> None:
        self.started = self.started or perf_counter()
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if self.started:
            shown = text.translate(_CONTROL_CHARACTERS) if sys.stdout.isatty() else text
            super().on_finalized_text(shown, stream_end)

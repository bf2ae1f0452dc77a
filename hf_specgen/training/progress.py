"""A progress bar on a terminal, and a line now and then in a log file or a pipe."""

import sys
from time import monotonic
from typing import Self

from huggingface_hub.utils import are_progress_bars_disabled, tqdm

SECONDS_BETWEEN_LINES = 30.0


class Progress:
    def __init__(self, title: str, total: int, unit: str, initial: int, is_shown: bool) -> None:
        self._title, self._total, self._unit, self.done, self._note = title, total, unit, initial, ""
        is_shown = is_shown and sys.stderr is not None and not are_progress_bars_disabled()
        has_bar = is_shown and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self._bar = tqdm(desc=title, total=total, unit=unit, initial=initial, disable=not has_bar)
        self._prints = is_shown and not has_bar
        self._started = self._printed = monotonic()

    def advance(self, count: int = 1, note: str = "") -> None:
        count = min(count, self._total - self.done)
        self.done, self._note = self.done + count, note
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(count)
        if monotonic() - self._printed >= SECONDS_BETWEEN_LINES:
            self._print()

    def _print(self) -> None:
        self._printed = monotonic()
        done = f"{self.done}%" if self._unit == "%" else f"{self.done:,} of {self._total:,} {self._unit}s"
        line = f"{self._title}: {done} after {tqdm.format_interval(self._printed - self._started)}"
        if self._prints:
            print(", ".join(filter(None, [line, self._note])), file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        self._print()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        self._print()

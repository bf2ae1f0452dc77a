"""What the stages of one training run share: its settings, its processes, its clock and its checkpoint."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from .checkpoint import TrainingCheckpoint
from .progress import Progress


@dataclass(frozen=True)
class Job:
    model: Any
    tokenizer: Any
    accelerator: Accelerator
    output: Path
    tokens: int
    seed: int
    minutes: float | None
    started: float
    max_length: int
    answer_tokens: int
    # Where these are None, the recipe decides.
    lr: float | None
    batch_size: int | None
    epochs: float | None

    @property
    def checkpoint(self) -> TrainingCheckpoint:
        return TrainingCheckpoint(self.output)

    def seconds_until(self, share: float) -> float:
        """The seconds left until this fraction of the time limit has passed."""
        return math.inf if self.minutes is None else self.started + 60 * self.minutes * share - monotonic()

    def broadcast(self, value: Any) -> Any:
        """Returns the main process's value on every process, so that all stop at the same step despite their clocks."""
        return gather_object([value])[0]

    def on_main(self, work: Callable[[], Any]) -> Any:
        """Runs `work` on the main process. Every process gets its result, or raises its OSError or ValueError."""
        return self.on_all(work if self.accelerator.is_main_process else lambda: None)

    def on_all(self, work: Callable[[], Any]) -> Any:
        """Runs `work` on every process, and returns the main one's result.

        An OSError or ValueError on any of them is raised on all, so that none is left waiting for the others.
        """
        result, failure = None, None
        try:
            result = work()
        except (OSError, ValueError) as error:
            failure = error
        results, failures = zip(*gather_object([(result, failure)]), strict=True)
        if first_failure := next(filter(None, [failure, *failures]), None):
            raise first_failure
        return results[0]

    def bar(self, title: str, total: int, unit: str, initial: int = 0) -> Progress:
        return Progress(title, total, unit, initial, self.accelerator.is_main_process)

    @contextmanager
    def seeded(self, *path: int) -> Iterator[None]:
        """Seeds one piece of work from `path`, so that a resumed run gives the same result as an uninterrupted one."""
        device = self.model.device
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            seed = hash((self.seed, *path)) % 2**63
            # `torch.manual_seed` would also seed the other devices, whose state `fork_rng` does not restore.
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                torch.get_device_module(device).set_rng_state(
                    torch.Generator(device).manual_seed(seed).get_state(), device
                )
            yield

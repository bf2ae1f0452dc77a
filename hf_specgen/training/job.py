"""What the stages of one training run share: its settings, its processes, its clock and its checkpoint."""

import json
import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from huggingface_hub.utils import tqdm

from ..utils.files import write_atomically

CHECKPOINT = "hf_specgen_checkpoint"
FORMAT_VERSION = 1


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

    @property
    def checkpoint(self) -> Path:
        return self.output / CHECKPOINT

    @property
    def trainer_state(self) -> Path:
        return self.checkpoint / "trainer.pt"

    def seconds_until(self, share: float) -> float:
        """The seconds left until this fraction of the time limit has passed."""
        return math.inf if self.minutes is None else self.started + 60 * self.minutes * share - monotonic()

    def broadcast(self, value: Any) -> Any:
        """Returns the main process's value on every process, so that all stop at the same step despite their clocks."""
        return gather_object([value])[0]

    def on_main(self, work: Callable[[], Any]) -> Any:
        """Runs `work` on the main process. Every process gets its result, or raises its OSError or ValueError."""
        result, failure = None, None
        try:
            result = work() if self.accelerator.is_main_process else None
        except (OSError, ValueError) as error:
            failure = error
        result, main_failure = self.broadcast((result, failure))
        if main_failure is not None:
            raise failure or main_failure
        return result

    def bar(self, title: str, total: int, unit: str, initial: int = 0) -> Any:
        silent = {} if self.accelerator.is_main_process else {"disable": True}
        return tqdm(desc=title, total=total, unit=unit, initial=initial, **silent)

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

    def open_checkpoint(self, settings: dict[str, Any], overwrite: bool) -> None:
        """Resumes from the checkpoint of a run with the same settings, or else starts a new checkpoint."""
        note, wanted = self.checkpoint / "settings.json", {"format_version": FORMAT_VERSION, **settings}
        if note.exists():
            found = json.loads(note.read_text())
            if not (changed := [name for name in wanted if found.get(name) != wanted[name]]):
                return
            if not overwrite:
                raise FileExistsError(
                    f"{str(self.output)!r} holds an unfinished run with another {changed[0].replace('_', ' ')}: "
                    "repeat its command to resume it, choose another folder, or pass `overwrite`."
                )
        self.drop_checkpoint()
        self.checkpoint.mkdir(parents=True)
        write_atomically(note, json.dumps(wanted))

    def drop_checkpoint(self) -> None:
        # Deleted first, so that a partly deleted checkpoint is never resumed.
        (self.checkpoint / "settings.json").unlink(missing_ok=True)
        shutil.rmtree(self.checkpoint, ignore_errors=True)

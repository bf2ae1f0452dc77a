"""The trainer's part of a checkpoint: the trained weights, the optimizer's state, and how far training has come.

accelerate writes them to a folder for each step. `progress.json` is written last, and names the folder that is whole.
"""

import json
import logging
import zlib
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from ..utils.configs import read_config
from ..utils.files import remove, sync, write_atomically, writing
from .job import Job
from .migration import load_version_1

logger = logging.getLogger(__name__)
_FILES = ("model.safetensors", "optimizer.bin")


class TrainerState:
    def __init__(self, job: Job, trained: dict[str, nn.Parameter], optimizer: Any) -> None:
        self._job, self._checkpoint, self._trained, self._optimizer = job, job.checkpoint, trained, optimizer
        job.accelerator.register_save_state_pre_hook(self._leave_out_frozen_weights)
        job.accelerator.register_load_state_pre_hook(self._load_weights)

    def _leave_out_frozen_weights(self, models: Any, weights: list[Any], folder: Any) -> None:
        weights[:] = [{name: weight.detach() for name, weight in self._trained.items()}]

    def _load_weights(self, models: list[Any], folder: Any) -> None:
        """accelerate's own loading refuses weights that share a buffer, as those of a GRU do under cuDNN."""
        models.clear()
        for name, weight in safetensors.torch.load_file(Path(folder, _FILES[0])).items():
            self._trained[name].detach().copy_(weight)

    def save(self, step: int, progress: float) -> None:
        """Only the main process calls this, since all hold the same state."""
        folder = self._folder(step)
        with writing(folder):
            remove(folder)
            self._job.accelerator.save_state(str(folder))
            for file in list(folder.iterdir()):
                if file.name in _FILES:
                    sync(file)
                else:  # each step is seeded, so saved generators would only replace the caller's
                    file.unlink()
            noted = {"step": step, "progress": progress, "crc32": _checksum(folder)}
        write_atomically(self._checkpoint.progress, json.dumps(noted))
        with writing(folder):
            for earlier in {*folder.parent.glob("step-*"), self._checkpoint.trainer_state_of_version_1} - {folder}:
                remove(earlier)

    def load(self) -> tuple[int, float]:
        """Restores the weights and the optimizer, and returns the step and the progress. Both are 0 after damage."""
        job, path = self._job, self._checkpoint.progress
        if not job.broadcast(self._checkpoint.has_trained):
            return 0, 0.0
        if not job.broadcast(path.exists()):
            path = self._checkpoint.trainer_state_of_version_1
            found = job.on_all(lambda: load_version_1(path, self._trained, self._optimizer))
        elif found := job.on_main(self._whole):
            with job.seeded():
                job.accelerator.load_state(str(self._folder(found[0])))
        if not found:
            logger.warning("%s or its weights are damaged, so training starts again from its first step.", path)
        return found or (0, 0.0)

    def _whole(self) -> tuple[int, float] | None:
        try:
            noted = read_config(self._checkpoint.progress)
            is_whole = noted["crc32"] == _checksum(self._folder(noted["step"]))
            return (int(noted["step"]), float(noted["progress"])) if is_whole else None
        except PermissionError as error:
            raise OSError(f"Cannot read {error.filename!r} ({error.strerror}): make it readable.") from error
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def _folder(self, step: int) -> Path:
        return self._checkpoint.folder / f"step-{step}"


def _checksum(folder: Path) -> int:
    value = 0
    for name in _FILES:
        with (folder / name).open("rb") as file:
            while chunk := file.read(1 << 24):
                value = zlib.crc32(chunk, value)
    return value

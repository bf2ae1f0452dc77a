"""The folder in which a run keeps its progress, so that the same command can resume it."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..checkpoints.destination import CONFIG
from ..utils.configs import read_config
from ..utils.files import TEMPORARY, remove, write_atomically, writing
from ..utils.staging import saved_file

CHECKPOINT = "hf_specgen_checkpoint"
FORMAT_VERSION = 2
# The key under which a result records the run that made it, in a drafter's `training` or a tuned model's config.
RUN_MARK = "hf_specgen_run"


@dataclass(frozen=True)
class TrainingCheckpoint:
    output: Path

    @property
    def folder(self) -> Path:
        return self.output / CHECKPOINT

    @property
    def settings(self) -> Path:
        return self.folder / "settings.json"

    @property
    def progress(self) -> Path:
        return self.folder / "progress.json"

    @property
    def trainer_state_of_version_1(self) -> Path:
        return self.folder / "trainer.pt"

    @property
    def has_trained(self) -> bool:
        return self.progress.exists() or self.trainer_state_of_version_1.exists()

    @property
    def is_version_1(self) -> bool:
        return self._saved_settings().get("format_version") == 1

    def open(self, settings: dict[str, Any], overwrite: bool) -> str:
        """Resumes a run with the same settings, or else starts a new one. Returns the run's value for `RUN_MARK`."""
        wanted = {"format_version": FORMAT_VERSION, **settings}
        with writing(self.folder):
            for path in list(self.folder.rglob("*.*")):
                if path.match(TEMPORARY) or path.is_dir():  # a killed write, or a folder in the place of a file
                    remove(path)
        if not self._resumes(wanted, overwrite):
            with writing(self.folder):
                remove(self.folder)
                self.folder.mkdir(parents=True)
            write_atomically(self.settings, json.dumps(wanted))
        elif self.is_version_1 and not self.has_trained:  # it has no weights that need the old statistics
            write_atomically(self.settings, json.dumps(wanted))
        return _digest(self._saved_settings())

    def _resumes(self, wanted: dict[str, Any], overwrite: bool) -> bool:
        # Version 1 lacks the later settings, whose defaults are None.
        found = self._saved_settings() | ({"format_version": FORMAT_VERSION} if self.is_version_1 else {})
        if not (changed := [name for name in wanted if found.get(name) != wanted[name]]):
            return True
        holds_work = any(self.folder.iterdir()) if self.folder.is_dir() else self.folder.exists()
        if overwrite or not holds_work:
            return False
        if not found.keys() >= {"format_version", "method"}:
            raise FileExistsError(
                f"{str(self.settings)!r} is missing or damaged, so the unfinished run cannot be resumed: "
                "pass `overwrite` to start it again, or choose another folder."
            )
        raise FileExistsError(
            f"{str(self.output)!r} holds an unfinished run with another {changed[0].replace('_', ' ')}: "
            "repeat its command to resume it, choose another folder, or pass `overwrite`."
        )

    def _saved_settings(self) -> dict[str, Any]:
        try:
            return read_config(self.settings)
        except (OSError, ValueError):
            return {}

    def made_the_output(self) -> bool:
        """Whether the result in the output folder is this run's own, because it was stopped as it was finishing."""
        with suppress(OSError, ValueError, AttributeError):
            config = read_config(saved_file(self.output, CONFIG))
            return (config.get("training") or config).get(RUN_MARK) == _digest(self._saved_settings())
        return False

    def clear(self, *kept: str) -> None:
        """Deletes everything but the settings and the entries named in `kept`."""
        with writing(self.folder):
            for path in list(self.folder.iterdir()):
                if path.name not in (self.settings.name, *kept):
                    remove(path)

    def drop(self) -> None:
        with suppress(OSError):  # a checkpoint that stays behind does no harm
            remove(self.folder)


def _digest(settings: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:16]

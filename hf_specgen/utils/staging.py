"""Replacing several files of a folder as one step, and leaving its other files alone.

The files are written to a temporary subfolder. Renaming that to `PENDING` commits the save, and then they are moved
into place. A process that is killed before the commit leaves the old files. After it, `saved_file` finds the new ones
wherever they are, and `finish_save` moves the rest.
"""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .files import TEMPORARY, remove, sync, temporary_in, writing

PENDING = ".hf_specgen-pending"


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields a temporary folder, whose files replace those of `folder` once all are written."""
    stage = temporary_in(folder)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            _recover(folder)
            try:
                stage.mkdir()
                yield stage
                for file in _files(stage):
                    sync(file)
                os.replace(stage, folder / PENDING)
                _move_pending(folder)
            except BaseException:
                shutil.rmtree(stage, ignore_errors=True)
                with suppress(OSError):
                    _move_pending(folder)  # so that other programs, which do not look in `PENDING`, can load it too
                raise


def write_all_atomically(folder: Path, files: Mapping[str, bytes]) -> None:
    with staged(folder) as stage:
        for name, content in files.items():
            (stage / name).write_bytes(content)


def saved_file(folder: Path, name: str) -> Path:
    return pending if (pending := folder / PENDING / name).is_file() else folder / name


def finish_save(folder: Path) -> None:
    """Completes a killed save if it was committed, and deletes its files if it was not."""
    if (folder / PENDING).is_dir() or any(folder.glob(TEMPORARY)):
        with writing(folder), _locked(folder):
            _recover(folder)


def _recover(folder: Path) -> None:
    for stage in list(filter(Path.is_dir, folder.glob(TEMPORARY))):
        with suppress(OSError):
            remove(stage)
    card, pending_card = folder / "README.md", folder / PENDING / "README.md"
    has_both = _is_pending(folder) and card.exists() and pending_card.exists()
    if has_both and card.stat().st_mtime > pending_card.stat().st_mtime:  # the user has edited it since the kill
        pending_card.unlink()
    _move_pending(folder)


def _is_pending(folder: Path) -> bool:
    # A link in a downloaded folder must not make us move files from somewhere else.
    return (folder / PENDING).is_dir() and not (folder / PENDING).is_symlink()


def _move_pending(folder: Path) -> None:
    if not _is_pending(folder):
        return
    # The config goes last, so that other programs do not take a first save for complete too early.
    for file in sorted(_files(folder / PENDING), key=lambda file: file.name == "config.json"):
        place = folder / file.relative_to(folder / PENDING)
        place.parent.mkdir(parents=True, exist_ok=True)
        os.replace(file, place)
    shutil.rmtree(folder / PENDING)


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keeps a save in progress from being taken for a killed one. Windows and some network disks have no such lock."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield

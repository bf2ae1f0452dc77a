"""Writing a file so that a reader sees the old content or the new, and explaining a write that fails."""

import errno
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from .text import first_sentence

TEMPORARY = ".hf_specgen-*.tmp"
_REMEDIES = {
    errno.ENOSPC: "free some space on that disk, and try again",
    errno.EDQUOT: "free some space on that disk, and try again",
    errno.EACCES: "change its permissions, or choose another place",
    errno.EPERM: "change its permissions, or choose another place",
}


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write into an OSError that names `path`, and not a temporary file."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers give the error number only in their message, and PyTorch raises a RuntimeError.
        number = re.search(r"\(os error (\d+)\)", str(error))
        if not number and not isinstance(error, OSError | SafetensorError | RuntimeError):
            raise
        code = int(number[1]) if number else getattr(error, "errno", None) or 0
        cause = os.strerror(code) if code else first_sentence(error)
        remedy = _REMEDIES.get(code, "check that it is writable and its disk has room, or choose another place")
        kind = PermissionError if code in (errno.EACCES, errno.EPERM) else OSError
        explained = kind(f"Cannot write {str(path)!r} ({cause}): {remedy}.")
        explained.errno = code or None
        raise explained from error


def check_writable(path: Path, folder: Path) -> None:
    """Tries a write in `folder` on behalf of `path`, since permissions do not show a full or read-only disk."""
    with writing(path):
        with suppress(FileNotFoundError):
            path.lstat()  # fails if the name is too long
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(bytes(4096))


def write_atomically(path: Path, content: str | bytes, keeps_mode: bool = False) -> None:
    temporary = temporary_in(path.parent)
    try:
        with writing(path):
            if keeps_mode and path.exists():
                temporary.touch(path.stat().st_mode & 0o777 | 0o600)
            temporary.write_bytes(content.encode() if isinstance(content, str) else content)
            sync(temporary)
            os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise


def temporary_in(folder: Path) -> Path:
    return folder / TEMPORARY.replace("*", uuid.uuid4().hex)


def sync(path: Path) -> None:
    """Without this, a crash could leave the renamed file empty, and a network disk could report an error too late."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def remove(path: Path) -> None:
    """Deletes a file or a folder. A folder is renamed first, so that nobody uses it when it is partly deleted."""
    if path.is_dir() and not path.is_symlink():
        os.replace(path, discarded := temporary_in(path.parent))
        shutil.rmtree(discarded, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)

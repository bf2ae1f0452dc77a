"""Faults at each operation that changes a file."""

import errno
import io
import os
import shutil
from contextlib import contextmanager

import pytest

DISK_FULL = OSError(errno.ENOSPC, "No space left on device", "a temporary name")


@contextmanager
def at_each_operation(callback):
    """Calls `callback` before each operation, and also after one that opens a file for writing."""
    inside = []

    def call():
        if not inside:  # the callback's own operations do not count
            inside.append(True)
            try:
                callback()
            finally:
                inside.clear()

    def watched(operation):
        return lambda *arguments, **options: call() or operation(*arguments, **options)

    def watched_open(file, mode="r", *arguments, original=io.open, **options):
        if "w" in mode and isinstance(file, os.PathLike) and "opener" not in options:
            call()
            original(file, "w").close()
            call()
        return original(file, mode, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "mkdir", "rmdir", "unlink", "fsync"):
            patch.setattr(os, name, watched(getattr(os, name)))
        patch.setattr(io, "open", watched_open)
        yield


@contextmanager
def failing(first, error, is_lasting=False):
    """Makes operation number `first` raise and, if the fault lasts, all later ones. Yields a list of the faults."""
    numbers, faults = iter(range(10**9)), []

    def fail():
        if next(numbers) == first or (faults and is_lasting):
            faults.append(error)
            raise error

    with at_each_operation(fail):
        yield faults


def killed_states(folder, work):
    """Runs `work`, and returns a copy of each different state in which a kill could have left `folder`."""
    copies, seen = [], []

    def copy():
        if folder.exists() and (state := contents(folder)) not in seen[-1:]:
            seen.append(state)
            copies.append(shutil.copytree(folder, folder.with_name(f"killed-{len(copies)}")))

    with at_each_operation(copy):
        work()
    return copies


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}

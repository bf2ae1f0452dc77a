"""Splits long work into small files, so that processes can share it and a killed run loses only the current piece."""

import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from ..utils.files import write_atomically, writing
from .job import Job

Shard = dict[str, Tensor]
_CHECKSUM = "crc32"


def shards(
    job: Job, folder: Path, make: Callable[[int], Shard], most: int | None, until: float | None
) -> Iterator[Shard]:
    """Yields the same shards on every process, calling `make` for those that are not whole on disk.

    No new shards are made once the fraction `until` of the time limit has passed, or if `until` is None. The first
    shard of each process is always made, and so is one that an earlier run had made and is now damaged or missing.
    """
    processes, rank = job.accelerator.num_processes, job.accelerator.process_index
    made_before = job.on_main(lambda: _open(folder))

    def provide(index: int, has_time: bool) -> None:
        is_wanted = (most is None or index < most) and (has_time or index < made_before)
        if is_wanted and read_shard(_path(folder, index)) is None:
            write_shard(_path(folder, index), make(index))

    for first in count(0, processes):
        has_time = job.broadcast(first == 0 or (until is not None and job.seconds_until(until) > 0))
        job.on_all(partial(provide, first + rank, has_time))
        for index in range(first, first + processes):
            if index == most or (shard := read_shard(_path(folder, index))) is None:
                return
            yield shard


def mark_last(folder: Path, index: int) -> None:
    """Records where the shards end, so that a resumed run notices if the last ones are missing."""
    write_atomically(_path(folder, index).with_suffix(".last"), b"")


def joined(parts: list[Shard]) -> Shard:
    return {name: torch.cat([part[name] for part in parts]).cpu() for name in parts[0]}


def write_shard(path: Path, shard: Shard) -> None:
    write_atomically(path, safetensors.torch.save({**shard, _CHECKSUM: torch.tensor(checksum(shard))}))


def read_shard(path: Path) -> Shard | None:
    """None if the file is missing or damaged."""
    try:
        shard = safetensors.torch.load(path.read_bytes())
    except (OSError, SafetensorError, KeyError):  # a KeyError means an unknown dtype
        return None
    if _CHECKSUM not in shard:  # release 0.1 wrote no checksum, and each of its shards has one of these tensors
        return shard if shard.keys() & {"lengths", "contexts"} else None
    return shard if shard.pop(_CHECKSUM).tolist() == checksum(shard) else None


def checksum(shard: Shard) -> int:
    return zlib.crc32(safetensors.torch.save(shard))


def _open(folder: Path) -> int:
    """Makes the folder, and returns how many shards earlier runs made in it."""
    with writing(folder):
        if folder.is_file():
            folder.unlink()
        folder.mkdir(parents=True, exist_ok=True)
        return max((int(path.stem) + 1 for path in folder.iterdir() if path.stem.isdecimal()), default=0)


def _path(folder: Path, index: int) -> Path:
    return folder / f"{index:06}.safetensors"

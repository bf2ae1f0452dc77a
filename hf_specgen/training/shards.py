"""Splits long work into small files, so that processes can share it and a killed run loses only the current piece."""

from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from ..utils.files import write_atomically
from .job import Job

Shard = dict[str, Tensor]


def shards(
    job: Job, folder: Path, make: Callable[[int], Shard], most: int | None, until: float | None
) -> Iterator[Shard]:
    """Yields the same shards on every process, calling `make` for those that are not yet on disk.

    No new shards are made once the fraction `until` of the time limit has passed, or if `until` is None. The first
    shard of each process is always made.
    """
    folder.mkdir(parents=True, exist_ok=True)
    processes, rank = job.accelerator.num_processes, job.accelerator.process_index
    for first in count(0, processes):
        paths = [
            folder / f"{index:06}.safetensors"
            for index in range(first, first + processes)
            if most is None or index < most
        ]
        if not paths:
            return
        has_time = job.broadcast(first == 0 or (until is not None and job.seconds_until(until) > 0))
        if has_time and rank < len(paths) and _read(paths[rank]) is None:
            write_atomically(paths[rank], safetensors.torch.save(make(first + rank)))
        job.accelerator.wait_for_everyone()
        for path in paths:
            if (shard := _read(path)) is None:
                return
            yield shard


def _read(path: Path) -> Shard | None:
    try:
        return safetensors.torch.load(path.read_bytes())
    except (OSError, SafetensorError):
        return None

"""The target's hidden states for training texts. Only those of a few texts are ever in memory."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..core.top_k import TOP, largest
from ..runner.exits import Exits
from ..utils.files import writing
from ..utils.machine import send
from .job import Job
from .padding import ROWS, padded
from .shards import Shard, read_shard, write_shard
from .texts import Text, Texts

MOST_PADDING = 1.15  # texts share a pass of the target if padding lengthens them by no more than this
MOST_IN_A_PASS = 2560  # tokens
STORED_TOGETHER = 96  # texts, so that many have a similar length
STORING_TIME = 0.5  # the fraction of a time limit after which training starts, and stores the rest as it goes
KEYS_VALUES = "keys_values"
Read = Callable[[Sequence[Text]], list[Shard]]


def states_after(
    exits: Exits, texts: Sequence[Text], layers: Sequence[int], kv_layers: Sequence[int] = ()
) -> list[dict[int | str, Tensor]]:
    """For each text, what each of these numbers of layers leaves: [tokens, width].

    Under `KEYS_VALUES` it also has those of any `kv_layers`: [tokens, layers, 2, heads, size].
    """
    found, layers = {}, sorted(set(layers))
    for group in _of_similar_length([len(text.tokens) for text in texts]):
        ids = pad_sequence([send(texts[index].tokens, exits.device) for index in group])
        ids = (padded(ids) if len(ids) + ROWS <= exits.position_limit else ids).T
        cache: Any = exits.new_cache() if kv_layers else None
        states: dict[int | str, Tensor] = dict(zip(layers, exits.states(ids, layers, cache=cache), strict=True))
        if kv_layers:
            pairs = [torch.stack([cache.layers[one].keys, cache.layers[one].values], dim=1) for one in kv_layers]
            states[KEYS_VALUES] = torch.stack(pairs, dim=1).movedim(-2, 1)
        for row, index in enumerate(group):
            found[index] = {layer: one[row, : len(texts[index].tokens)] for layer, one in states.items()}
    return [found[index] for index in range(len(texts))]


def teacher_of(exits: Exits, last: Tensor) -> Shard:
    """What distillation needs: the last layer's states, which are far smaller than logits, and the top tokens."""
    return {"last": last.bfloat16(), "likely": largest(exits.logits(padded(last))[: len(last)], TOP)[1]}


def _of_similar_length(lengths: list[int]) -> Iterator[list[int]]:
    group: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        most = min(MOST_PADDING * sum(lengths[one] for one in (*group, index)), MOST_IN_A_PASS)
        if group and (len(group) + 1) * lengths[index] > most:
            yield group
            group = []
        group.append(index)
    yield group


class TargetStates:
    """Computes states as they are needed. Where reuse pays, it also stores them for the later epochs."""

    def __init__(self, job: Job, texts: Texts, read: Read, is_reused: bool) -> None:
        self._texts, self._read, self._folder = texts, read, job.checkpoint.folder / "states"
        # A GPU computes states about as fast as a disk returns them, and storing them would make it wait.
        self._stores = is_reused and job.model.device.type == "cpu" and job.on_main(self._make_room)
        if self._stores and not job.broadcast(job.checkpoint.has_trained):
            self._store_all(job)

    def _make_room(self) -> bool:
        text = self._texts[0]
        needed = sum(one.nbytes for one in self._read([text])[0].values()) / len(text.tokens) * self._texts.token_count
        if not self._folder.is_dir() and 0 < needed < shutil.disk_usage(self._folder.parent).free / 2:
            with writing(self._folder):
                self._folder.mkdir()
        return self._folder.is_dir()

    def _store_all(self, job: Job) -> None:
        indices, size = range(len(self._texts)), STORED_TOGETHER * job.accelerator.num_processes
        with job.bar("Storing the model's states", len(indices), "text") as bar:
            for first in indices[::size]:
                if job.broadcast(job.seconds_until(STORING_TIME) <= 0):
                    return
                own = indices[first + job.accelerator.process_index * STORED_TOGETHER :][:STORED_TOGETHER]
                job.on_all(partial(self._store, own))
                bar.advance(size)

    def _store(self, indices: Sequence[int]) -> None:
        self.of(indices)

    def of(self, indices: Sequence[int]) -> list[Shard]:
        texts = [self._texts[index] for index in indices]
        if not self._stores:
            return self._read(texts)
        paths = [self._folder / f"{index:07}.safetensors" for index in indices]
        stored = [read_shard(path) for path in paths]
        if all(stored):
            return [one for one in stored if one]
        # All are read, since rounding depends on the other texts of a pass, and a resumed run must get the same states.
        found = [old or new for old, new in zip(stored, self._read(texts), strict=True)]
        for path, old, states in zip(paths, stored, found, strict=True):
            if not old:
                write_shard(path, {name: one.contiguous() for name, one in states.items()})
        return found

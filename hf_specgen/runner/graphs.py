"""Runs functions of fixed shapes as CUDA graphs. Each is recorded on first need, and checked against an eager run."""

import math
from collections.abc import Callable, Hashable
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.device_drafts import Arrays, Buffer, Tensors
from ..core.fixed_layout import MaskSize
from ..utils.cuda_graphs import Recorder, outside_inference_mode
from ..utils.device_only import DeviceOnly, NeedsHost
from ..utils.text import first_sentence
from .transfer import Transfer

MOST_GRAPHS = 128  # beyond these, the one that has been unused for longest is dropped
TIMED_RUNS = 2
SLOWER = 1.25  # times the eager run. A large pass takes about as long either way, so there is room for noise
ROUNDING = 0.05  # of an output's norm, for kernels that add up in no fixed order


class Outputs(NamedTuple):
    downloaded: Tensors
    kept: Tensors  # on the device, until the next replay of any graph


Function = Callable[[Tensors], Outputs]


class NotRecorded(Exception):
    """The message says why."""


class _Graph:
    """Its outputs are copied out of the memory pool, where the next graph would overwrite them."""

    def __init__(self, arrays: Arrays, device: torch.device, buffer: Buffer) -> None:
        self.inputs = Transfer({name: torch.from_numpy(array.copy()) for name, array in arrays.items()}, device)
        self.results: Transfer
        self.kept: Tensors = {}
        self.recorded: Any = None
        self._device, self._buffer = device, buffer

    def allocate(self, like: Outputs) -> None:
        self.results = Transfer(like.downloaded, self._device)
        self.kept = {name: self._buffer(name, tuple(one.shape), one.dtype) for name, one in like.kept.items()}
        del self._buffer  # it refers to the owner of this graph, and a cycle would delay freeing both

    @property
    def outputs(self) -> Tensors:
        return self.results.tensors | self.kept

    def issue(self, function: Function) -> None:
        found = function(self.inputs.tensors)
        for name, place in self.outputs.items():
            place.copy_((found.downloaded | found.kept)[name])


class Graphs:
    """One thread at a time may use them. They hold no reference to the weights that they read."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.recording_seconds = device, 0.0
        self._state: Hashable = None
        self._clear()

    def __len__(self) -> int:
        return len(self._graphs)

    def _clear(self) -> None:
        self._graphs: dict[Hashable, _Graph] = {}
        self._memory: dict[tuple[str, torch.dtype], Tensor] = {}
        self._buffers: dict[Hashable, Tensor] = {}
        self._recorder = Recorder(self.device)  # a memory pool cannot be used again once its last graph is gone

    def follow(self, state: Hashable) -> None:
        """Drop all graphs if this has changed. It stands for the addresses and settings that they all freeze."""
        if state != self._state and self._graphs:
            self._clear()
        self._state = state

    def buffer(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory at a fixed address, for a large input or output. Buffers of one name may overlap."""
        if (found := self._buffers.get((name, shape, dtype))) is None:
            size, memory = math.prod(shape), self._memory.get((name, dtype))
            with outside_inference_mode():
                if memory is None or len(memory) < size:
                    try:
                        memory = self._memory[name, dtype] = torch.ones(size, dtype=dtype, device=self.device)
                    except torch.OutOfMemoryError as error:
                        raise NotRecorded(_reason_for(error)) from error
                found = self._buffers[name, shape, dtype] = memory[:size].view(shape)
        return found

    def run(
        self, key: Hashable, mask_size: MaskSize, function: Function, arrays: Arrays, meanwhile: Callable[[], None]
    ) -> tuple[Arrays, Tensors]:
        """One upload, one replay, one download and one wait. The results last until the next `run`.

        `key` stands for all that `function` depends on, apart from the shapes of `arrays`. Recording runs `function`
        several times, so running it again must change nothing. Raises `NotRecorded`.
        """
        key, self.recording_seconds = (key, *[array.shape for array in arrays.values()]), 0.0
        masked = (key, mask_size.queries, mask_size.slots)
        if key not in self._graphs and masked not in self._graphs:
            start = perf_counter()
            graph = self._record(function, arrays)
            self._graphs[masked if mask_size.is_used else key] = graph
            if len(self._graphs) > MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            self.recording_seconds = perf_counter() - start
        key = key if key in self._graphs else masked
        graph = self._graphs[key] = self._graphs.pop(key)
        graph.inputs.upload(arrays)
        graph.recorded.replay()
        graph.results.download()
        try:
            meanwhile()
        finally:
            self._recorder.wait()
        return graph.results.arrays, graph.kept

    def _record(self, function: Function, arrays: Arrays) -> _Graph:
        try:
            with outside_inference_mode():
                return self._record_and_check(function, arrays)
        except BaseException as error:
            if not self._graphs:
                self._recorder = Recorder(self.device)
            if isinstance(error, NotRecorded) or not isinstance(error, Exception):
                raise
            raise NotRecorded(_reason_for(error)) from error

    def _record_and_check(self, function: Function, arrays: Arrays) -> _Graph:
        graph, recorder = _Graph(arrays, self.device, self.buffer), self._recorder
        graph.inputs.upload(arrays)
        with recorder.warming_up():
            like = function(graph.inputs.tensors)  # the first run compiles kernels, and checks them
        graph.allocate(like)
        with recorder.warming_up():
            with DeviceOnly(self.device):
                graph.issue(function)
            eager = self._seconds(lambda: graph.issue(function))
        expected = {name: one.clone() for name, one in graph.outputs.items()}

        graph.recorded = recorder.record(lambda: graph.issue(function))
        for one in graph.outputs.values():
            one.zero_()
        graph.recorded.replay()
        for name, found in graph.outputs.items():
            if not _agree(found, expected[name]):
                raise NotRecorded(f"a replay gave other {name} than an eager pass")
        if (replayed := self._seconds(graph.recorded.replay)) > SLOWER * eager:
            raise NotRecorded(f"a replay took {replayed / eager:.1f} times as long as an eager pass")
        return graph

    def _seconds(self, run: Callable[[], None]) -> float:
        times = []
        for _ in range(TIMED_RUNS):
            self._recorder.wait()
            start = perf_counter()
            run()
            self._recorder.wait()
            times.append(perf_counter() - start)
        return min(times)


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Rounding can swap tokens that nearly tie, so whole numbers need only agree for the most part."""
    if not found.is_floating_point():
        return bool((found == expected).float().mean() >= 0.5)
    found, expected = (one.float().nan_to_num(0, 0, 0).clamp(-1e4, 1e4) for one in (found, expected))
    return bool((found - expected).norm() <= ROUNDING * expected.norm())


def _reason_for(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return "there is too little memory to record it"
    return str(error) if isinstance(error, NeedsHost) else f"recording failed ({first_sentence(error)})"

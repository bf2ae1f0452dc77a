"""Records CUDA graphs, in a way that leaves other threads' CUDA work alone."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

_one_at_a_time = threading.Lock()  # PyTorch allows one recording in a process
# Held while the default generator's state is swapped or rewound, and by our own draws that this could undo.
generator_lock = threading.Lock()
_failed: list[Any] = []  # after a failed recording, PyTorch's allocator may still point to the graph


def graph_api(device: torch.device) -> Any:
    """`torch.cuda`, or None if this device has no graphs. The tests put a stand-in for it here."""
    return torch.cuda if device.type == "cuda" else None


def has_graphs(device: torch.device) -> bool:
    return graph_api(device) is not None


class Recorder:
    """Its graphs share one memory pool, so they must not run at the same time, or leave their results in it."""

    def __init__(self, device: torch.device) -> None:
        self._cuda, self._device = graph_api(device), device
        self._pool = self._cuda.graph_pool_handle()
        # cuBLAS has a workspace for each stream. On a stream that only records, it lies in the graphs' own pool,
        # where `torch.compile` cannot free it. The priority picks a stream that other code is unlikely to share.
        self._recording, self._warming = self._cuda.Stream(device, priority=-1), self._cuda.Stream(device)

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """For the eager runs that must come before a recording, to compile kernels and set libraries up."""
        current = self._cuda.current_stream(self._device)
        self._warming.wait_stream(current)
        try:
            with self._cuda.stream(self._warming):
                yield
        finally:
            current.wait_stream(self._warming)

    def record(self, issue: Callable[[], Any]) -> Any:
        """`torch.cuda.graph` is not used, since it waits for the whole device and empties every thread's cache."""
        graph = self._cuda.CUDAGraph()
        self.wait()
        with (
            _one_at_a_time,
            _without_collection(),
            outside_inference_mode(),
            self._cuda.device(self._device),
            self._cuda.stream(self._recording),
        ):
            try:
                self._begin(graph)
                issue()
                graph.capture_end()
            except BaseException:
                self._abandon(graph)
                raise
        return graph

    def wait(self) -> None:
        self._cuda.current_stream(self._device).synchronize()

    def _begin(self, graph: Any) -> None:
        # PyTorch bars the default generator's state from all threads while it records, and for good if that fails.
        # Our graphs draw no random numbers, so it is shown a copy.
        generator = self._cuda.default_generators[self._cuda.current_device()]
        with generator_lock:
            state = generator.graphsafe_get_state()
            generator.graphsafe_set_state(generator.clone_state())
            try:
                graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            finally:
                generator.graphsafe_set_state(state)

    def _abandon(self, graph: Any) -> None:
        """After a lack of memory or an interrupt, the recording ends normally. A kept graph would pin its pool."""
        try:
            graph.capture_end()
        except RuntimeError:
            _failed.append(graph)
            with suppress(RuntimeError):  # some releases leave the allocator in recording mode
                self._cuda.memory._cuda_endAllocateToPool(self._cuda.current_device(), self._pool)


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """A tensor from inference mode could not be written to in a later call, and a graph has some of its own."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@contextmanager
def _without_collection() -> Iterator[None]:
    """The collector could destroy an old graph, which CUDA forbids in a thread that is recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

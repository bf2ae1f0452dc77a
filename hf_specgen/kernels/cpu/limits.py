"""What this processor can do at best: loops that only read, and loops that only multiply."""

from collections.abc import Callable, Sequence
from functools import cache
from time import perf_counter

import numpy as np
import torch
from numba import prange
from torch import Tensor

from . import host, simd
from .host import FLOAT32

READ_AHEAD = 8192  # bytes
CHAINS = 12  # independent sums: enough to hide each instruction's latency, and few enough for the registers
STEPS = 10_000_000


def read_seconds(weights: Sequence[Tensor], lanes: int) -> float:
    """To read each of these contiguous tensors once, in the fastest of several patterns."""
    spans = np.array([(weight.data_ptr(), weight.nbytes) for weight in weights], dtype=np.int64)
    threads = torch.get_num_threads()
    return min(_seconds(_build_read(lanes), spans, streams, threads) for streams in (1, 2, 4))


def operations_per_second(lanes: int) -> dict[str, float]:
    """A multiplication and its addition count as two."""
    threads, found = torch.get_num_threads(), {}
    for name, pairs in {"float32": 0, **({"bfloat16": 1} if lanes == 16 and host.has_bfloat16_dot() else {})}.items():
        seconds = min(_seconds(_build_multiply(lanes, pairs), STEPS, threads) for _ in range(4))
        found[name] = threads * STEPS * CHAINS * lanes * 2 * (1 + pairs) / seconds
    return found


def _seconds(kernel: Callable[..., float], *arguments: object) -> float:
    with host.kernel_threads():
        start = perf_counter()
        kernel(*arguments)
        return perf_counter() - start


@cache
def _build_read(lanes: int) -> Callable[..., float]:
    count = 4 * lanes

    def read(spans: np.ndarray, streams: int, threads: int) -> float:
        totals = np.zeros(threads, np.float32)
        for worker in prange(threads):
            highest = simd.splat(np.float32(0), count)
            for index in range(len(spans)):
                length = spans[index, 1] // (threads * streams * count * 4) * count * 4
                first = spans[index, 0] + np.int64(worker) * streams * length
                for along in range(0, length, count * 4):
                    for stream in range(streams):
                        place = first + stream * length + along
                        for line in range(0, count * 4, 64):
                            simd.prefetch(place + READ_AHEAD + line)
                        highest = simd.maximum(highest, simd.load(place, FLOAT32, count))
            totals[worker] = simd.total(highest)
        return totals[0]

    return host.compile_kernel(read, lanes)


@cache
def _build_multiply(lanes: int, pairs: int) -> Callable[..., float]:
    count = CHAINS * lanes

    def multiply(steps: int, threads: int) -> float:
        starts = np.empty((threads, count), np.float32)
        for worker in prange(threads):
            own = starts[worker]
            for index in range(count):  # all different, or the compiler would keep only one chain
                own[index] = index + steps
            sums = simd.load(np.int64(own.ctypes.data), FLOAT32, count)
            factor = simd.splat(np.float32(1 / steps), count)
            for _ in range(steps):
                sums = simd.multiply_add(factor, factor, sums, pairs)
            simd.store(np.int64(own.ctypes.data), sums, FLOAT32)
        return starts[0, 0]

    return host.compile_kernel(multiply, lanes, pairs)

"""Measures this processor's peak memory bandwidth and peak arithmetic throughput."""

from collections.abc import Callable, Sequence
from functools import cache
from time import perf_counter
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from . import host, simd
from .host import FLOAT32
from .vectors import BF16, F32, Vectors

READ_AHEAD = 8192  # bytes
CHAINS = 12  # independent sums: enough to hide each instruction's latency, and few enough for the registers
STEPS = 10_000_000


def read_seconds(weights: Sequence[Tensor], lanes: int) -> float:
    """The time to read each of these contiguous tensors once, with the fastest of several access patterns."""
    spans = np.array([(weight.data_ptr(), weight.nbytes) for weight in weights], dtype=np.int64)
    threads = torch.get_num_threads()
    return min(_seconds(_build_read(lanes), spans, streams, threads) for streams in (1, 2, 4))


def operations_per_second(lanes: int) -> dict[str, float]:
    """Peak floating-point operations per second, by dtype. A multiply-add counts as two."""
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


@intrinsic(prefer_literal=True)
def _multiply_in_registers(_: Any, address: Any, steps: Any, lanes: Any, paired: Any) -> Any:
    """A loop of multiply-adds in registers.

    It loads `CHAINS` vectors from `address` and stores them back, so that the compiler cannot optimise any of them
    away.
    """
    size, is_paired = lanes.literal_value, paired.literal_value

    def emit(v: Vectors, at: ir.Value, count: ir.Value, *_: Any) -> None:
        build, homes = v.builder, [v.offset(at, chain * size * 4) for chain in range(CHAINS)]
        sums = [cgutils.alloca_once_value(build, v.read(home, F32, size)) for home in homes]
        factor = v.read(at, BF16, 2 * size) if is_paired else v.read(at, F32, size)
        with cgutils.for_range(build, count):
            for one in sums:
                so_far = build.load(one)
                more = v.dot_pairs(so_far, factor, factor) if is_paired else v.call("fma", factor, factor, so_far)
                build.store(more, one)
        for home, one in zip(homes, sums, strict=True):
            v.write(home, build.load(one))

    return simd.emits(types.void(types.int64, types.int64, lanes, paired), emit)


@cache
def _build_multiply(lanes: int, pairs: int) -> Callable[..., float]:
    def multiply(steps: int, threads: int) -> float:
        sums = np.ones((threads, CHAINS * lanes), np.float32)
        for worker in prange(threads):
            _multiply_in_registers(np.int64(sums[worker].ctypes.data), steps, lanes, pairs)
        return sums[0, 0]

    return host.compile_kernel(multiply, lanes, pairs)

"""What this processor can run, and how Numba kernels are compiled and launched on it."""

import hashlib
import os
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import numba
import torch
from llvmlite import binding
from numba.core import codegen
from numba.core.registry import cpu_target

from .vectors import Storage

STORAGE = {
    torch.float32: Storage.FLOAT32,
    torch.bfloat16: Storage.BFLOAT16,
    torch.float16: Storage.FLOAT16,
}
FLOAT32 = int(Storage.FLOAT32)  # Numba kernels accept only plain integer constants
# Numba's fallback thread pool aborts the process if two threads enter it.
_pool_lock = threading.RLock()


def vector_lanes() -> int | None:
    """Float32 numbers per register, or None where the kernels cannot run."""
    if numba.config.DISABLE_JIT or _pool_owner() != os.getpid():  # OpenMP does not survive a fork
        return None
    if _is_arm():  # NEON is always there, even where LLVM lists no features
        return 4
    features = _features()
    if not {"+avx2", "+fma", "+f16c"} <= features:
        return None
    return 16 if {"+avx512f", "+avx512bw"} <= features else 8


def has_bfloat16_dot() -> bool:
    return "+avx512bf16" in _features()


def has_byte_dot(lanes: int) -> bool:
    """Whether one instruction adds four products of bytes to each sum: VNNI on x86, and `sdot` on ARM."""
    if lanes == 4:
        return _is_arm() and _compiles_to_sdot()
    return {16: "+avx512vnni", 8: "+avxvnni"}[lanes] in _features()


@cache
def _is_arm() -> bool:
    # On Windows, an emulated x86 Python also reports the real machine.
    return platform.machine().lower() in ("aarch64", "arm64") and not binding.get_process_triple().startswith("x86")


@cache
def _compiles_to_sdot() -> bool:
    """LLVM knows of `sdot` from the processor's name, not its listed features, and aborts if asked for it in vain."""
    code = """
        declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
        define i32 @dot(<16 x i8> %a, <16 x i8> %b) {
            %left = sext <16 x i8> %a to <16 x i32>
            %right = sext <16 x i8> %b to <16 x i32>
            %products = mul <16 x i32> %left, %right
            %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
            ret i32 %sum
        }
    """
    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    machine = binding.Target.from_triple(triple).create_target_machine(name, features)
    return "sdot" in machine.emit_assembly(binding.parse_assembly(code))


@cache
def _features() -> frozenset[str]:
    chosen = numba.config.CPU_FEATURES
    return frozenset((codegen.get_host_cpu_features() if chosen is None else chosen).split(","))


@cache
def _pool_owner() -> int:
    threads = torch.get_num_threads()
    numba.get_num_threads()  # starts the pool, which resets the OpenMP setting shared with PyTorch
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    return os.getpid()


@contextmanager
def kernel_threads() -> Iterator[None]:
    """Kernels run inside this block, on as many threads as PyTorch uses."""
    _pool_owner()
    before = numba.get_num_threads()
    numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))
    try:
        with _pool_lock if numba.threading_layer() == "workqueue" else nullcontext():
            yield
    finally:
        numba.set_num_threads(before)


@cache
def source_digest() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def compile_kernel(function: Callable[..., Any], *variant: int, parallel: bool = True) -> Callable[..., Any]:
    """Compiles the function on its first call, and caches the machine code on disk."""
    # Numba names its cache files after the function, and notices changes only in the function's own file. So the name
    # includes the variant and a hash of all kernel sources.
    function.__qualname__ = "_".join([function.__name__, *map(str, variant), source_digest()])
    options: dict[str, Any] = {"parallel": parallel, "nogil": True, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no folder can be written
        return numba.njit(**options)(function)

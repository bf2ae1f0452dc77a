"""Memory in use: the process's resident set on a CPU, and PyTorch's allocations on an accelerator."""

import ctypes
import gc
import re
from contextlib import suppress
from pathlib import Path

import psutil
import torch


def memory_in_use(device: torch.device) -> int:
    gc.collect()
    if device.type != "cpu":
        return torch.accelerator.memory_allocated(device)
    with suppress(OSError, AttributeError):  # glibc keeps freed memory, which would be counted against the next method
        ctypes.CDLL("libc.so.6").malloc_trim(0)
    return psutil.Process().memory_info().rss


def reset_peak(device: torch.device) -> bool:
    """Resets the peak memory counter, and returns whether this system supports that."""
    memory_in_use(device)
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        return True
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def peak_memory(device: torch.device) -> int | None:
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else None

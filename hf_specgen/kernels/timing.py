"""Times kernels against each other."""

from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import torch

from ..utils.cuda_graphs import Recorder, has_graphs
from ..utils.machine import wait_for


def time_in_turns(
    kernels: dict[str, Callable[[], Any]], device: torch.device, turns: int = 5, calls: int = 8, replayed: bool = True
) -> dict[str, float]:
    """Seconds for a call of each. If `replayed`, they run as CUDA graphs, so that launching them does not count."""

    def repeat(run: Callable[[], Any]) -> None:
        for _ in range(calls):
            run()

    runs: dict[str, Callable[[], None]] = {name: partial(repeat, run) for name, run in kernels.items()}
    if replayed and has_graphs(device):
        recorder = Recorder(device)
        with recorder.warming_up():
            for run in kernels.values():
                run()
        runs = {name: recorder.record(run).replay for name, run in runs.items()}
    samples: dict[str, list[float]] = {name: [] for name in kernels}
    for _ in range(turns + 1):
        for name, run in runs.items():
            wait_for(device)
            start = perf_counter()
            run()
            wait_for(device)
            samples[name].append((perf_counter() - start) / calls)
    return {name: median(times[1:]) for name, times in samples.items()}  # the first turn compiles

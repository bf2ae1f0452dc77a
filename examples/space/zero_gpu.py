"""ZeroGPU lends a GPU to a decorated function for a limited time, and runs that function in another process."""

import os
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from time import monotonic
from typing import Any

from results import Comparison

ON_ZERO_GPU = os.environ.get("SPACES_ZERO_GPU") == "true"
if ON_ZERO_GPU:
    import spaces

GPU_SECONDS = 60
RUN_SECONDS = 50  # the rest is for moving the models to the GPU, and for the last pass
Run = Callable[..., Generator[Comparison, None, None]]


def with_gpu(run: Run) -> Run:
    """On ZeroGPU, the comparison gets a GPU, and ends with a message before its time is up."""
    if not ON_ZERO_GPU:
        return run

    @spaces.GPU(duration=GPU_SECONDS)
    def within_time(*arguments: Any) -> Generator[Comparison, None, None]:
        deadline = monotonic() + RUN_SECONDS
        with closing(run(*arguments)) as states:
            for state in states:
                if state.outcome is None and monotonic() > deadline:
                    yield replace(state, out_of_time=True)
                    return
                yield state

    return within_time

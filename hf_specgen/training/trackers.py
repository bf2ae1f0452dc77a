"""Reports a run's loss and figures to TensorBoard, Weights & Biases and the like, through accelerate."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from .job import Job

LOGS = "runs"  # the folder in the output, for trackers that write files


def checked_trackers(report_to: str | Sequence[str] | None) -> list[str]:
    names = [report_to] if isinstance(report_to, str) else list(report_to or [])
    names = [name for name in names if name != "none"]
    for name in names:
        if name not in list(LOGGER_TYPE_TO_CLASS):
            raise ValueError(f"`report_to` must be one of {', '.join(LOGGER_TYPE_TO_CLASS)}, not {name!r}.")
        if name not in map(str, get_available_trackers()):
            raise ValueError(f"`report_to` names {name}, which is not installed: run `pip install {name}`.")
    return names


@contextmanager
def tracked(job: Job, settings: dict[str, Any]) -> Iterator[None]:
    job.accelerator.init_trackers("hf_specgen", {name: one for name, one in settings.items() if one is not None})
    try:
        yield
    finally:
        for tracker in job.accelerator.trackers:  # `end_training` would also end the caller's process group
            tracker.finish()

"""Runs steps in another process, so that a crash, a hang or a broken CUDA context ends only one of them."""

import logging
import multiprocessing
import warnings
from collections.abc import Callable, Iterator, Sequence
from logging.handlers import BufferingHandler
from time import monotonic
from typing import Any, NamedTuple

import torch
import transformers

from ...utils.machine import wait_for
from ...utils.text import first_sentence

PASSED, FAILED, SKIPPED = "ok", "FAILED", "skipped"


class Step(NamedTuple):
    name: str
    run: Callable[[], str]  # it must be picklable, and returns what it found
    deadline: float  # on the monotonic clock


class Outcome(NamedTuple):
    status: str
    detail: str


class Skip(Exception):
    """This step does not apply here. The message says why."""


class Failure(Exception):
    """A check found a fault. The message says which."""


def outcomes(steps: Sequence[Step], device: torch.device) -> Iterator[Outcome]:
    """One for each step, as soon as it is known."""
    worker: _Worker | None = None
    try:
        for step in steps:
            if monotonic() >= step.deadline:
                yield Outcome(SKIPPED, "out of time")
                continue
            worker = worker or _Worker(device)
            outcome, is_usable = worker.run(step)
            if not is_usable:
                worker.stop()
                worker = None
            yield outcome
    finally:
        if worker is not None:
            worker.stop()


class _Worker:
    def __init__(self, device: torch.device) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(other_end, device))
        self._process.start()
        other_end.close()

    def run(self, step: Step) -> tuple[Outcome, bool]:
        """Also returns whether this process can take another step."""
        try:
            self._pipe.send(step.run)
            if not self._pipe.poll(max(step.deadline - monotonic(), 0)):
                return Outcome(SKIPPED, "stopped when its time was up"), False
            return self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(5)
            return Outcome(FAILED, f"its process died with exit code {self._process.exitcode}"), False

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(pipe: Any, device: torch.device) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        while True:
            outcome = attempt(pipe.recv())
            pipe.send((outcome, _still_works(device)))
    except (EOFError, KeyboardInterrupt):
        return


def _still_works(device: torch.device) -> bool:
    """After an illegal memory access, every further CUDA call of the process fails."""
    try:
        wait_for(device)
    except RuntimeError:
        return False
    return True


def attempt(run: Callable[[], str]) -> Outcome:
    """A logged warning is a failure too, since it means that a fast path gave way to a slow one."""
    logger, handler = logging.getLogger("hf_specgen"), BufferingHandler(capacity=1000)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        outcome = Outcome(PASSED, run())
    except Skip as reason:
        return Outcome(SKIPPED, str(reason))
    except Exception as error:
        detail = str(error) if isinstance(error, Failure) else f"{type(error).__name__}: {first_sentence(error)}"
        outcome = Outcome(FAILED, detail)
    finally:
        logger.removeHandler(handler)
    logged = [record.getMessage() for record in handler.buffer]
    return Outcome(FAILED, " ".join([*logged, outcome.detail])) if logged else outcome

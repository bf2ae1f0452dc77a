"""The Ray actor that holds the draft model: one of this drafter's own, or the one of `hf-specgen serve-drafter`."""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import torch

from ...utils import ray_cluster
from ..draft_model.vocabulary import TokenIds
from .messages import Answer, Ask, Key
from .worker import DraftWorker

NAMESPACE = "hf_specgen"
_starting = threading.Lock()


def shared_name(model: str) -> str:
    return f"drafter {os.path.abspath(model) if os.path.isdir(model) else model}"


class DraftActor:
    def __init__(self, load: Callable[[], Any], kernels: bool, threads: int | None) -> None:
        torch.set_num_threads(threads or torch.get_num_threads())
        self._fault: Exception | None = None
        try:
            self._worker = DraftWorker(load(), kernels)
        except (OSError, ValueError, TypeError) as error:  # Ray would bury the message
            self._fault = error

    def token_ids(self) -> TokenIds | Exception:
        return self._fault or self._worker.token_ids

    def draft(self, asks: Sequence[Ask], ended: Collection[Key]) -> Answer:
        return self._worker.draft(asks, ended)

    def text_count(self) -> int:
        return len(self._worker.texts)


class Link(ABC):
    """The way to one actor. A copy of it makes its own connection."""

    def __init__(self, address: str | None) -> None:
        self._address, self.handle = address, None
        self._finalizer: Any = None
        self._stored: list[Any] = []  # references that keep objects in Ray's store

    @abstractmethod
    def _actor(self, ray: Any) -> Any: ...

    @staticmethod
    def _end(ray: Any, handles: list[Any]) -> None:
        ray_cluster.leave()

    def open(self) -> TokenIds | None:
        """It waits until the model is loaded. None means that it was open already."""
        with _starting:
            if self.handle is not None:
                return None
            # Otherwise Ray would hide or renumber the GPUs, and `device_map` would not mean what it does here.
            if self._address is None:
                os.environ.setdefault("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", "1")
            ray = ray_cluster.join(self._address, log_to_driver=False)
            handles: list[Any] = []
            self._finalizer = weakref.finalize(self, self._end, ray, handles)
            self._finalizer.atexit = False  # Ray stops by itself then
            try:
                handles.append(self._actor(ray))
                if isinstance(found := ray.get(handles[0].token_ids.remote()), Exception):
                    raise found
            except BaseException as error:
                self._finalizer()
                if isinstance(error, ray.exceptions.RayError):
                    raise OSError(
                        f"The drafter's actor did not start: {str(error).strip().splitlines()[-1]}"
                    ) from error
                raise
            self.handle = handles[0]
            return found

    def call(self, asks: Sequence[Ask], ended: Collection[Key]) -> "Future[Answer]":
        """It never waits."""
        if (handle := self.handle) is None:
            raise ConnectionError("it has been released")
        return handle.draft.remote(asks, ended).future()

    def renew(self) -> None:  # noqa: B027
        """Called while the actor does not answer. It never waits."""

    def close(self) -> None:
        self.handle, self._stored = None, []
        if self._finalizer is not None:
            self._finalizer()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"handle": None, "_finalizer": None, "_stored": []}


class OwnActor(Link):
    """Ray starts it again if it dies."""

    def __init__(
        self, address: str | None, load: Callable[[], Any], kernels: bool, wants_gpu: bool, holds_model: bool
    ) -> None:
        """`holds_model` says that `load` carries a loaded model, and not only its name."""
        super().__init__(address)
        self._holds_model = holds_model
        self._load, self._kernels, self._wants_gpu = load, kernels, wants_gpu

    def _actor(self, ray: Any) -> Any:
        is_local = self._address is None
        if (gpus := int(self._wants_gpu and not is_local)) > ray.available_resources().get("GPU", 0):
            raise ValueError('The Ray cluster has no free GPU for the drafter: free one, or pass `device_map="cpu"`.')
        # On this machine it gets the cores that the target leaves.
        threads = max(ray_cluster.cores_here() - torch.get_num_threads(), 1) if is_local else None
        place = ray_cluster.this_node() if is_local else None
        kind = ray.remote(DraftActor).options(num_cpus=0, num_gpus=gpus, max_restarts=-1, scheduling_strategy=place)
        # Ray frees a large argument once the actor has started, but a restart needs the model again.
        self._stored = [ray.put(self._load)] if self._holds_model else []
        return kind.remote(self._stored[0] if self._stored else self._load, self._kernels, threads)

    @staticmethod
    def _end(ray: Any, handles: list[Any]) -> None:
        if handles and ray.is_initialized():
            ray.kill(handles[0])
        ray_cluster.leave()


class SharedActor(Link):
    def __init__(self, address: str, model: str) -> None:
        super().__init__(address)
        self._model, self._is_renewing = model, False

    def _actor(self, ray: Any) -> Any:
        try:
            return ray.get_actor(shared_name(self._model), NAMESPACE)
        except ValueError:
            raise ValueError(
                f"Nothing on this Ray cluster drafts with {self._model!r}: run `hf-specgen serve-drafter` with that "
                "`--model` first."
            ) from None

    def renew(self) -> None:
        """A server that was started again has another actor under the same name."""
        import ray

        def look_up() -> None:
            with suppress(ValueError):
                if ray.is_initialized() and self.handle is not None:
                    self.handle = self._actor(ray)
            self._is_renewing = False

        if not self._is_renewing:
            self._is_renewing = True
            threading.Thread(target=look_up, daemon=True).start()

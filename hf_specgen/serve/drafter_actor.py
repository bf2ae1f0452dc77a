"""The model's side of `serve-drafter`, as a named Ray actor. HTTP stays in the command's process."""

import asyncio
import os
from collections.abc import AsyncIterator, Collection, Sequence
from functools import partial
from typing import cast

import ray
import torch

from ..drafters.draft_model.vocabulary import TokenIds
from ..drafters.remote.actors import NAMESPACE, shared_name
from ..drafters.remote.messages import Answer, Ask, Key
from ..utils import ray_cluster
from .drafting import DraftingService
from .local import Loader
from .on_ray import Replica
from .protocol import ApiError, ChatBody, CompletionBody, Delta
from .settings import Settings

HEALTH_SECONDS = 10


class SharedDrafter(Replica):
    def __init__(self, load: Loader, settings: Settings, share: float, threads: int) -> None:
        torch.set_num_threads(threads)  # Ray would give it one
        super().__init__(partial(DraftingService, load, settings, share))

    @property
    def _drafting(self) -> DraftingService:
        return cast(DraftingService, self._service)

    def token_ids(self) -> TokenIds | Exception:
        return ValueError(self._fault) if self._fault else self._drafting.worker.token_ids

    def text_count(self) -> int:
        return len(self._drafting.worker.texts)

    async def draft(self, asks: Sequence[Ask], ended: Collection[Key]) -> Answer:
        return await asyncio.wrap_future(self._drafting.draft(asks, ended))


class ActorService:
    """The actor runs on this machine, on the device that the command names. Ray starts it again if it dies."""

    def __init__(self, load: Loader, settings: Settings, share: float, address: str | None) -> None:
        os.environ.setdefault("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", "1")
        ray_cluster.join(address)
        try:
            self._start(load, settings, share)
        except BaseException:
            ray_cluster.leave()
            raise

    def _start(self, load: Loader, settings: Settings, share: float) -> None:
        self.address, name = ray.get_runtime_context().gcs_address, shared_name(settings.name)
        if any(
            one == {"name": name, "namespace": NAMESPACE} for one in ray.util.list_named_actors(all_namespaces=True)
        ):
            raise ValueError(f"This Ray cluster has a drafter with {settings.name!r} already: stop that one first.")
        kind = ray.remote(SharedDrafter).options(
            name=name, namespace=NAMESPACE, num_cpus=0, max_restarts=-1, scheduling_strategy=ray_cluster.this_node()
        )
        self._handle = kind.remote(load, settings, share, torch.get_num_threads())
        if fault := ray.get(self._handle.fault.remote()):
            raise ValueError(fault)

    def is_healthy(self) -> bool:
        try:
            ray.get(self._handle.check_health.remote(), timeout=HEALTH_SECONDS)
        except ray.exceptions.RayError:
            return False
        return True

    def close(self) -> None:
        ray.kill(self._handle)
        ray_cluster.leave()

    async def answer(self, body: ChatBody | CompletionBody, user: int) -> AsyncIterator[list[Delta]]:
        events = self._handle.answer.remote(body, user)
        try:
            async for reference in events:
                if isinstance(event := await reference, ApiError):
                    raise event
                yield event
        except ray.exceptions.RayError:
            raise ApiError(503, "The model's process has died: send the request again.") from None
        finally:
            ray.cancel(events)

"""The model's side of a server as replicas on Ray Serve. Keys, limits and metrics stay in the command's process."""

import asyncio
import hashlib
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, cast

import ray
import torch
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError

from ..api.batcher import MEMORY_SHARE
from ..utils import ray_cluster
from ..utils.machine import free_memory
from .local import Loader, LocalService
from .protocol import ApiError, ChatBody, CompletionBody, Delta
from .settings import DRAIN_SECONDS, Settings

ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
ATTEMPTS = 4
OPENING = 1024  # characters of a plain prompt that tell its conversation


class Replica:
    def __init__(self, start: Callable[[], LocalService]) -> None:
        self._service: LocalService | None = None
        self._fault = ""
        try:
            self._service = start()
        except (OSError, ValueError, TypeError) as error:  # Ray would try again and again, and bury the message
            self._fault = str(error)

    def fault(self) -> str:
        return self._fault

    def check_health(self) -> None:
        if not (self._fault or (self._service is not None and self._service.is_healthy())):
            raise RuntimeError("The engine has stopped.")

    async def answer(self, body: ChatBody | CompletionBody, user: int) -> AsyncIterator[list[Delta] | ApiError]:
        """A refusal is sent as a value, since Ray would log an exception as a failure."""
        try:
            if self._service is None:
                raise ApiError(503, "A replica could not load the model.")
            async with aclosing(cast(AsyncGenerator[list[Delta], None], self._service.answer(body, user))) as answer:
                async for deltas in answer:
                    yield deltas
        except ApiError as error:
            yield error


class RayService:
    def __init__(self, load: Loader, settings: Settings, replicas: int, address: str | None, wants_gpu: bool) -> None:
        self._name, self._is_local = f"hf_specgen-{uuid.uuid4().hex[:8]}", address is None
        ray_cluster.join(address)
        try:
            self._handle = self._deploy(load, settings, replicas, _resources(replicas, wants_gpu))
            if fault := self._handle.fault.remote().result():
                raise ValueError(fault)
        except BaseException:
            self.close()
            raise

    def _deploy(self, load: Loader, settings: Settings, replicas: int, resources: dict[str, float]) -> Any:
        if self._is_local and settings.cache_bytes is None and not resources["num_gpus"]:  # they share this memory
            settings = replace(settings, cache_bytes=int(MEMORY_SHARE * free_memory(torch.device("cpu")) / replicas))
        deployment = serve.deployment(
            Replica,
            num_replicas=replicas,
            ray_actor_options=resources,
            max_ongoing_requests=1 << 16,  # each replica limits its own queue
            max_queued_requests=settings.most_waiting,  # while no replica is up
            request_router_config=RequestRouterConfig(request_router_class=ROUTER),
            graceful_shutdown_timeout_s=DRAIN_SECONDS,
            graceful_shutdown_wait_loop_s=0.2,
            logging_config={"enable_access_log": False, "log_level": "WARNING"},
        )
        serve.start(proxy_location="Disabled", logging_config={"log_level": "WARNING"})
        return serve.run(deployment.bind(partial(LocalService, load, settings)), name=self._name, route_prefix=None)

    def is_healthy(self) -> bool:
        application = serve.status().applications.get(self._name)
        deployments = application.deployments.values() if application else ()
        return any(one.replica_states.get("RUNNING") for one in deployments)

    def close(self) -> None:
        if not self._is_local:
            serve.delete(self._name)
        ray_cluster.leave()

    async def answer(self, body: ChatBody | CompletionBody, user: int) -> AsyncIterator[list[Delta]]:
        """A request goes to another replica if its own is full or dies, unless the client has a part of the answer."""
        session, has_sent = conversation_of(body, user), False
        for attempt in range(ATTEMPTS):
            events, held = self._handle.options(stream=True, session_id=session).answer.remote(body, user), []
            try:
                async for event in events:
                    if isinstance(event, ApiError):
                        raise event
                    held += event
                    if body.stream:
                        has_sent = has_sent or bool(held)
                        yield held
                        held = []
                yield held
                return
            except ApiError as error:
                if error.status not in (429, 503) or has_sent or attempt == ATTEMPTS - 1:
                    raise
            except (BackPressureError, DeploymentUnavailableError):
                raise ApiError(429, "No replica is ready, and the queue is full: try again soon.") from None
            except ray.exceptions.RayError:
                if has_sent or attempt == ATTEMPTS - 1:
                    raise ApiError(503, "The replica that was answering has died: send the request again.") from None
                await asyncio.sleep(0.5 * attempt)
            finally:
                events.cancel()
            session = uuid.uuid4().hex


def conversation_of(body: ChatBody | CompletionBody, user: int) -> str:
    """All turns of a chat start with the same messages, up to the user's first."""
    if isinstance(body, ChatBody):
        first = next((at for at, message in enumerate(body.messages) if message.role == "user"), 0)
        opening = repr([message.content for message in body.messages[: first + 1]])
    else:
        opening = str(body.prompt)[:OPENING]
    return hashlib.sha256(f"{user} {opening}".encode()).hexdigest()


def _resources(replicas: int, wants_gpu: bool) -> dict[str, float]:
    """One GPU each, if the cluster has any. The cores are shared out, and Ray sets the number of threads from that."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = sum(node.get("GPU", 0) for node in nodes) * wants_gpu
    if 0 < gpus < replicas:
        raise ValueError(f"The cluster has {gpus:.0f} GPUs for {replicas} replicas: ask for fewer, or `--device cpu`.")
    cores = [node.get("CPU", 0) for node in nodes]
    fitting = (share for share in range(int(max(cores)), 0, -1) if sum(own // share for own in cores) >= replicas)
    return {"num_cpus": 1 if gpus else next(fitting, 0), "num_gpus": int(gpus > 0)}

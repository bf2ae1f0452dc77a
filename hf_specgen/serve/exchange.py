"""One request over HTTP, from its first byte to its last, or until the client hangs up."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from time import perf_counter
from typing import Any, cast

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from .metrics import Metrics
from .protocol import ApiError, ChatBody, CompletionBody, Delta, Service
from .responses import Responder

logger = logging.getLogger(__name__)
HUNG_UP = 499
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def error_response(error: ApiError) -> Response:
    headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(error.status)
    return JSONResponse(error.body, error.status, headers)


class Exchange(Response):
    """Starlette's own responses notice a hang-up only when they write, and a waiting request writes nothing."""

    def __init__(
        self, service: Service, body: ChatBody | CompletionBody, user: int, model: str, metrics: Metrics
    ) -> None:
        super().__init__()
        self._service, self._body, self._user, self._metrics = service, body, user, metrics
        self._responder, self._is_streaming, self._status = Responder(body, model), False, HUNG_UP

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tasks = [asyncio.create_task(self._respond(scope, receive, send)), asyncio.create_task(_hang_up(receive))]
        try:
            with self._metrics.open.track_inprogress():
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            self._metrics.requests.labels(self._status).inc()
            self._metrics.count(self._responder.usage)
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._generate(send)
            self._status, error = 200, None
        except OSError:  # the connection has gone
            return
        except Exception as cause:
            if not isinstance(cause, ApiError):
                logger.exception("A request failed")
            error = cause if isinstance(cause, ApiError) else ApiError(500, "The server failed. Its log has the cause.")
            self._status = error.status
        if not self._is_streaming:
            await (error_response(error) if error else JSONResponse(self._responder.whole()))(scope, receive, send)
            return
        options = self._body.stream_options
        last = [error.body] if error else [self._responder.usage_chunk()] if options and options.include_usage else []
        await send({"type": "http.response.body", "body": _events(last) + b"data: [DONE]\n\n"})

    async def _generate(self, send: Send) -> None:
        start, has_tokens = perf_counter(), False
        answer = cast(AsyncGenerator[list[Delta], None], self._service.answer(self._body, self._user))
        async with aclosing(answer):
            async for deltas in answer:
                if deltas and not has_tokens:
                    has_tokens = True
                    self._metrics.first_token.observe(perf_counter() - start)
                chunks = [self._responder.add(delta) for delta in deltas]
                if not self._body.stream:
                    continue
                if not self._is_streaming:
                    self._is_streaming = True
                    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                if events := _events([chunk for own in chunks for chunk in own]):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
        self._metrics.duration.observe(perf_counter() - start)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _events(chunks: list[dict[str, Any]]) -> bytes:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()

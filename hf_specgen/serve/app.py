"""The routes, and the checks that come before the model's side sees a request."""

import asyncio
import hmac
import time
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .exchange import HUNG_UP, Exchange, error_response
from .metrics import Metrics
from .protocol import ApiError, ChatBody, CompletionBody, Service
from .settings import MOST_BODY_BYTES, Settings


def make_app(service: Service, settings: Settings, keys: Sequence[str] = ()) -> FastAPI:
    app, metrics = FastAPI(title="hf_specgen", openapi_url=None), Metrics()
    card = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "hf_specgen"}

    def check_model(name: str | None) -> None:
        if name and name not in (settings.name, settings.name.rstrip("/").rpartition("/")[2]):
            message = f"This server has no model {name!r:.200}: ask for {settings.name!r}."
            raise ApiError(404, message, "model", "model_not_found")

    async def exchange(request: Request, kind: type[ChatBody] | type[CompletionBody]) -> Response:
        user = _user_of(request, keys)
        body = _parsed(await _read_body(request), kind)
        check_model(body.model)
        return Exchange(service, body, user, settings.name, metrics)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await exchange(request, ChatBody)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await exchange(request, CompletionBody)

    @app.get("/v1/models")
    async def models(request: Request) -> dict[str, Any]:
        _user_of(request, keys)
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> dict[str, Any]:
        _user_of(request, keys)
        check_model(name)
        return card

    @app.get("/health")
    async def health() -> dict[str, str]:
        if not await asyncio.to_thread(service.is_healthy):
            raise ApiError(503, "No engine is running.")
        return {"status": "ok"}

    @app.get("/metrics")
    async def show_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refuse(_request: Request, error: ApiError) -> Response:
        metrics.requests.labels(error.status).inc()
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def refuse_route(_request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: POST to /v1/chat/completions or /v1/completions, or GET /v1/models."
        return error_response(ApiError(error.status_code, message))

    return app


def _user_of(request: Request, keys: Sequence[str]) -> int:
    """The index of the request's key. Without keys, all clients are one user."""
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    matches = [hmac.compare_digest(given.strip().encode(), key.encode()) for key in keys]
    if keys and not (scheme.lower() == "bearer" and any(matches)):
        raise ApiError(
            401, "The API key is missing or wrong: send it as `Authorization: Bearer KEY`.", code="invalid_api_key"
        )
    return matches.index(True) if keys else 0


async def _read_body(request: Request) -> bytearray:
    body = bytearray()
    try:
        async for part in request.stream():
            if len(body) + len(part) > MOST_BODY_BYTES:
                raise ApiError(
                    413, f"A request may have {MOST_BODY_BYTES >> 20} MiB: shorten it.", code="body_too_large"
                )
            body += part
    except ClientDisconnect:
        raise ApiError(HUNG_UP, "The client hung up.") from None
    return body


def _parsed(data: bytearray, kind: type[ChatBody] | type[CompletionBody]) -> ChatBody | CompletionBody:
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        # Of a field's several allowed types, the one that was read furthest is probably the one that was meant.
        fault = max(error.errors(include_input=False, include_url=False), key=lambda one: len(one["loc"]))
    place = ".".join(str(part) for part in fault["loc"] if isinstance(part, int) or part.replace("_", "").isalnum())
    raise ApiError(
        400,
        f"{f'`{place:.200}`' if place else 'The body'} is not valid: {fault['msg']}.",
        place.partition(".")[0] or None,
    )

"""The routes."""

import hmac
import os
import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from sgl_prebuilt.serving.errors import Refusal
from sgl_prebuilt.serving.front_end import FrontEnd
from sgl_prebuilt.serving.openai_api import Chat, Completion
from sgl_prebuilt.serving.protocol import Exchange
from sgl_prebuilt.serving.responses import GenerationEndpoint, json_response, refusal_response
from sgl_prebuilt.serving.sglang_api import Generate

_ROUTES: dict[str, type[Exchange]] = {
    "/generate": Generate,
    "/v1/completions": Completion,
    "/v1/chat/completions": Chat,
}


def make_app(
    front_end: FrontEnd,
    model_info: dict[str, Any],
    server_info: Callable[[], dict[str, Any]],
    api_key: str | None,
) -> ASGIApp:
    app, created = FastAPI(openapi_url=None), int(time.time())

    endpoints = {path: GenerationEndpoint(front_end, route) for path, route in _ROUTES.items()}
    for path, endpoint in endpoints.items():
        app.router.routes.append(Route(path, endpoint, methods=["POST"]))

    @app.get("/v1/models")
    async def models() -> Response:
        model = {
            "id": front_end.model,
            "object": "model",
            "created": created,
            "owned_by": "sgl-prebuilt",
            "max_model_len": front_end.intake.context_length,
        }
        return json_response({"object": "list", "data": [model]})

    # SGLang's older clients use the get_ names.
    @app.get("/model_info")
    @app.get("/get_model_info")
    async def describe_model() -> Response:
        return json_response(model_info)

    @app.get("/server_info")
    @app.get("/get_server_info")
    async def describe_server() -> Response:
        return json_response(server_info())

    @app.get("/health")
    async def health() -> Response:
        if not front_end.workers.any_ready:
            raise Refusal(503, "no worker is running")
        return Response()

    @app.exception_handler(Refusal)
    async def refuse(_: Request, refusal: Refusal) -> Response:
        return refusal_response(refusal)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {request.scope['path']}: {error.detail}"
        return json_response(
            Refusal(error.status_code, message).body(), error.status_code, error.headers
        )

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        # Generation needs none of FastAPI's layers, which every request and event would pass.
        direct = endpoints.get(scope["path"]) if scope["method"] == "POST" else None
        await (direct or app)(scope, receive, send)

    return _KeyCheck(dispatch, api_key) if api_key else dispatch


class _KeyCheck:
    """For every path but /health, which probes and routers call without one."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, os.fsencode(key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        allowed = scheme.lower() == b"bearer" and hmac.compare_digest(key, self._key)
        if allowed or scope["path"] == "/health":
            await self._app(scope, receive, send)
        else:
            refusal = Refusal(401, "send the API key as 'Authorization: Bearer KEY'")
            await refusal_response(refusal)(scope, receive, send)

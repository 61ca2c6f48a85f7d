"""The routes."""

import hmac
import time
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from sgl_prebuilt.serving.errors import Refusal
from sgl_prebuilt.serving.front_end import FrontEnd
from sgl_prebuilt.serving.openai_api import Chat, Completion
from sgl_prebuilt.serving.protocol import Exchange
from sgl_prebuilt.serving.responses import GenerationResponse, json_response, refusal_response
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
) -> FastAPI:
    app, created = FastAPI(openapi_url=None), int(time.time())

    async def require_key(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        right = hmac.compare_digest(key.encode("latin-1"), (api_key or "").encode())
        if scheme.lower() != "bearer" or not right:
            raise Refusal(401, "send the API key as 'Authorization: Bearer KEY'")

    routes = APIRouter(dependencies=[Depends(require_key)] if api_key else [])
    for path, route in _ROUTES.items():
        routes.post(path)(_endpoint(front_end, route))

    @routes.get("/v1/models")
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
    @routes.get("/model_info")
    @routes.get("/get_model_info")
    async def describe_model() -> Response:
        return json_response(model_info)

    @routes.get("/server_info")
    @routes.get("/get_server_info")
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

    app.include_router(routes)
    return app


def _endpoint(front_end: FrontEnd, route: type[Exchange]) -> Callable[[], Awaitable[Response]]:
    async def generate() -> Response:
        return GenerationResponse(front_end, route)

    return generate

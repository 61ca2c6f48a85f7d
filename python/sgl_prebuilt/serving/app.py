"""The HTTP routes, the API key check, and the responses for errors."""

import asyncio
import hmac
import logging
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from sgl_prebuilt.serving.errors import HttpError
from sgl_prebuilt.serving.front_end import FrontEnd
from sgl_prebuilt.serving.parsing import ROUTES
from sgl_prebuilt.serving.probe import Probe
from sgl_prebuilt.serving.responses import GenerationEndpoint, json_response

#: Probes and routers call these without the API key.
_OPEN_PATHS = ("/health", "/health_generate")
_REFUSAL_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_FLUSH_RETRY_SECONDS = 0.1


class App:
    """A Starlette router with no middleware, which would slow every event of every stream."""

    def __init__(
        self,
        front_end: FrontEnd,
        model_info: dict[str, Any],
        server_info: Callable[[], dict[str, Any]],
        api_key: str | None,
    ) -> None:
        self._front_end, self._model_info, self._server_info = front_end, model_info, server_info
        self._key = os.fsencode(api_key) if api_key else None
        self._probe = Probe(front_end)
        self._model_card = {
            "id": front_end.model,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "sgl-prebuilt",
            "max_model_len": front_end.intake.context_length,
        }
        generation = GenerationEndpoint(front_end)
        self._router = Router(
            [
                *(Route(path, generation, methods=["POST"]) for path in ROUTES),
                Route("/health", self._health),
                Route("/health_generate", self._health_generate),
                Route("/flush_cache", self._flush_cache, methods=["GET", "POST"]),
                Route("/v1/models", self._list_models),
                Route("/v1/models/{model:path}", self._retrieve_model),
                Route("/model_info", self._describe_model),
                Route("/server_info", self._describe_server),
                # SGLang's older clients use these names.
                Route("/get_model_info", self._describe_model),
                Route("/get_server_info", self._describe_server),
            ]
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # so that the router raises its 404s and 405s
        try:
            self._check_key(scope)
            return await self._router(scope, receive, send)
        except HttpError as error:
            refusal, headers = error, _REFUSAL_HEADERS.get(error.status)
        except HTTPException as error:
            message = f"{scope['method']} {scope['path']}: {error.detail}"
            refusal, headers = HttpError(error.status_code, message), dict(error.headers or {})
        except Exception:
            logging.getLogger("sgl_prebuilt").exception("a request failed")
            refusal, headers = HttpError(500, "the server failed; its log says why"), None
        response = json_response(refusal.body(scope["path"]), refusal.status, headers)
        del refusal  # its traceback is a reference cycle that keeps the request's body alive
        await response(scope, receive, send)

    def _check_key(self, scope: Scope) -> None:
        if self._key and scope["path"] not in _OPEN_PATHS:
            scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            if not (scheme.lower() == b"bearer" and hmac.compare_digest(key, self._key)):
                raise HttpError(401, "send the API key as 'Authorization: Bearer KEY'")

    async def _health(self, _: Request) -> Response:
        if not self._front_end.workers.any_ready:
            raise HttpError(503, "no worker is running")
        return Response()

    async def _health_generate(self, _: Request) -> Response:
        if failure := await self._probe.failure():
            raise HttpError(503, failure)
        return Response()

    async def _flush_cache(self, request: Request) -> Response:
        seconds = math.nan
        with suppress(ValueError):
            seconds = float(request.query_params.get("timeout", 0))
        if not 0 <= seconds < math.inf:
            raise HttpError(400, "timeout must be a number of seconds, 0 or more")
        deadline = time.monotonic() + seconds
        while not await self._front_end.workers.flush_caches():
            if time.monotonic() >= deadline or await request.is_disconnected():
                raise HttpError(400, "the cache was not flushed: requests are waiting or running")
            await asyncio.sleep(_FLUSH_RETRY_SECONDS)
        return PlainTextResponse("Cache flushed.\n")

    async def _list_models(self, _: Request) -> Response:
        return json_response({"object": "list", "data": [self._model_card]})

    async def _retrieve_model(self, request: Request) -> Response:
        name, served = request.path_params["model"], self._front_end.model
        if name not in (served, ""):
            message = f"there is no model {name!r}; this server has {served!r}"
            raise HttpError(404, message, "model_not_found")
        return json_response(self._model_card) if name else await self._list_models(request)

    async def _describe_model(self, _: Request) -> Response:
        return json_response(self._model_info)

    async def _describe_server(self, _: Request) -> Response:
        return json_response(self._server_info())

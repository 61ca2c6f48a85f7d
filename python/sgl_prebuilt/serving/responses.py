"""Answers a generation request, whole or as server-sent events, while its client is there."""

import asyncio
import json
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sgl_prebuilt.serving.errors import Refusal
from sgl_prebuilt.serving.front_end import Asked, FrontEnd
from sgl_prebuilt.serving.generation import Generation
from sgl_prebuilt.serving.protocol import Exchange

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def json_response(content: Any, status: int = 200, headers: Any = None) -> Response:
    # Escaped to ASCII, since a client's text may hold half a surrogate pair.
    return Response(json.dumps(content), status, headers, "application/json")


def refusal_response(refusal: Refusal) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
    return json_response(refusal.body(), refusal.status, headers.get(refusal.status))


class GenerationEndpoint:
    """Plain ASGI: one `finally` covers every way of ending, and a burst of requests costs less."""

    def __init__(self, front_end: FrontEnd, route: type[Exchange]) -> None:
        self._front_end, self._route = front_end, route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self._front_end.require_room()
            body = await _read_body(request, self._front_end.limits.max_body_bytes)
        except Refusal as refusal:
            await refusal_response(refusal)(scope, receive, send)
            return
        except ClientDisconnect:
            return

        answering = asyncio.current_task()
        assert answering

        def stop(_: object) -> None:
            answering.cancel()

        leaving = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        leaving.add_done_callback(stop)
        try:
            await self._answer(request, body, send)
        except asyncio.CancelledError:
            if not leaving.done():
                raise
        finally:
            leaving.remove_done_callback(stop)
            leaving.cancel()

    async def _answer(self, request: Request, body: bytes, send: Send) -> None:
        header = request.headers.get("x-data-parallel-rank")
        try:
            async with self._front_end.generate(self._route, body, header) as (asked, generation):
                if asked.stream:
                    return await _stream(asked, generation, send)
                async for _ in generation.changes():
                    pass
            answer = json_response(asked.exchange.answer(generation.outputs, asked.prompts.batched))
        except Refusal as refusal:
            answer = refusal_response(refusal)
        await answer(request.scope, request.receive, send)


async def _stream(asked: Asked, generation: Generation, send: Send) -> None:
    """The status waits for the first token, so a failure until then gets its own."""
    exchange, started, body = asked.exchange, False, b""
    try:
        async for changed in generation.changes():
            events = [
                e for output in changed for e in exchange.events(output, asked.prompts.batched)
            ]
            body = _encode(events)
            if not started:
                started = True
                await send(
                    {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                )
            if body and generation.unfinished:  # the last events go in one write with the end
                await send({"type": "http.response.body", "body": body, "more_body": True})
        body += _encode(exchange.last_events(generation.outputs))
    except Refusal as refusal:
        if not started:
            raise
        body = _encode([refusal.body()])
    await send({"type": "http.response.body", "body": body + b"data: [DONE]\n\n"})


def _encode(events: list[Any]) -> bytes:
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()


async def _read_body(request: Request, limit: int) -> bytes:
    too_large = Refusal(413, f"the body is larger than the limit of {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)

"""Answers a generation request, whole or as server-sent events, while its client is there."""

import asyncio
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sgl_prebuilt.serving.bodies import Bodies
from sgl_prebuilt.serving.errors import Refusal
from sgl_prebuilt.serving.front_end import FrontEnd
from sgl_prebuilt.serving.generation import Generation
from sgl_prebuilt.serving.reading import Asked, Unread

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
#: After writing more than this at once, a request rests for about four times as long as that took.
_LONG_WRITE, _REST_SECONDS_PER_BYTE = 16 * 2**10, 50e-9
_MAX_IGNORED_HEADER = 2000


def json_response(content: Any, status: int = 200, headers: Any = None) -> Response:
    # Escaped to ASCII, since a client's text may hold half a surrogate pair.
    return Response(json.dumps(content), status, headers, "application/json")


class GenerationEndpoint:
    """Plain ASGI: one `finally` covers every way of ending, and a burst of requests costs less."""

    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end, self._bodies = front_end, Bodies(front_end.limits.max_body_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        front_end, headers, path = self._front_end, Headers(scope=scope), scope["path"]
        front_end.require_room()
        with suppress(ClientDisconnect), _while_connected(receive) as watch_client:
            length = int(headers.get("content-length", 0))
            async with self._bodies.receive(receive, length) as body:
                watch_client()
                asked = await front_end.read(
                    Unread(path, body, headers.get("x-data-parallel-rank"))
                )
            del body
            async with front_end.generate(asked) as generation:
                if asked.stream:
                    return await _stream(asked, generation, path, send)
                async for _ in generation.changes():
                    pass
            text = await _encode_answer(asked.writer.answer(generation.outputs, asked.batched))
            answer = Response(text, media_type="application/json")
            answer.raw_headers += _ignored_keys_header(asked)
            await answer(scope, receive, send)


@contextmanager
def _while_connected(receive: Receive) -> Iterator[Callable[[], None]]:
    """Yields a function to call once the body has come. After that, a disconnect ends the block."""
    answering, watchers = asyncio.current_task(), []
    assert answering

    def stop(_: object) -> None:
        answering.cancel()

    def watch() -> None:
        watchers.append(asyncio.ensure_future(receive()))  # only a disconnect can come
        watchers[0].add_done_callback(stop)

    try:
        yield watch
    except asyncio.CancelledError:
        if not (watchers and watchers[0].done()):
            raise
    finally:
        for watcher in watchers:
            watcher.remove_done_callback(stop)
            watcher.cancel()


async def _stream(asked: Asked, generation: Generation, path: str, send: Send) -> None:
    """The status waits for the first token, so a failure until then gets its own."""
    writer, started, body = asked.writer, False, b""
    try:
        async for changed in generation.changes():
            body = _encode([e for output in changed for e in writer.events(output, asked.batched)])
            if not started:
                started, headers = True, _STREAM_HEADERS + _ignored_keys_header(asked)
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            if body and generation.unfinished:  # the last events go in one write with the end
                await send({"type": "http.response.body", "body": body, "more_body": True})
                if len(body) > _LONG_WRITE:
                    await asyncio.sleep(len(body) * _REST_SECONDS_PER_BYTE)
        body += _encode(writer.last_events(generation.outputs))
    except Refusal as refusal:
        if not started:
            raise
        body = _encode([refusal.body(path)])
    await send({"type": "http.response.body", "body": body + b"data: [DONE]\n\n"})


def _encode(events: list[Any]) -> bytes:
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()


async def _encode_answer(answer: Any) -> str:
    """A batch's results one by one, since together they may hold millions of ids."""
    if not isinstance(answer, list):
        return json.dumps(answer)
    parts = []
    for result in answer:
        parts.append(json.dumps(result))
        await asyncio.sleep(0)
    return f"[{', '.join(parts)}]"


def _ignored_keys_header(asked: Asked) -> list[tuple[bytes, bytes]]:
    if not asked.ignored_keys:
        return []
    keys = ", ".join(quote(key, errors="replace") for key in asked.ignored_keys)
    return [(b"x-ignored-keys", keys[:_MAX_IGNORED_HEADER].encode())]

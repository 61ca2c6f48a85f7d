"""Receives requests' bodies, within limits on their size, their time and their sum."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from sgl_prebuilt.serving.errors import HttpError
from sgl_prebuilt.serving.parser_pool import SMALL_BODY

UPLOAD_SECONDS = 300
#: The bodies in memory together may be as large as this many of the largest.
BODIES_AT_ONCE = 32


class Bodies:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._held = max_bytes, 0

    @asynccontextmanager
    async def receive(self, receive: Receive, declared_bytes: int) -> AsyncIterator[bytes]:
        """The body counts towards the sum until the caller leaves."""
        self._check_size(declared_bytes)
        body, loop = bytearray(), asyncio.get_running_loop()
        deadline, more = loop.time() + UPLOAD_SECONDS, True
        try:
            while more:
                try:  # most bodies come in one piece, and are spared the cost of a timer
                    piece = receive()
                    message = await (
                        asyncio.wait_for(piece, deadline - loop.time()) if body else piece
                    )
                except asyncio.TimeoutError:
                    raise HttpError(408, f"the body took over {UPLOAD_SECONDS} s to come") from None
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                body += message["body"]
                self._held += len(message["body"])
                more = message["more_body"]
                self._check_size(len(body))
                if len(body) >= SMALL_BODY and self._held > BODIES_AT_ONCE * self._max_bytes:
                    raise HttpError(429, "too many large bodies are waiting to be read; try again")
            yield bytes(body)
        finally:
            self._held -= len(body)

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise HttpError(413, f"the body is larger than the limit of {self._max_bytes} bytes")

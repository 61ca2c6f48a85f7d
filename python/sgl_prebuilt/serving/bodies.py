"""Receives request bodies, with limits on size, upload time and total memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from sgl_prebuilt.serving.errors import HttpError
from sgl_prebuilt.serving.parser_pool import SMALL_BODY

UPLOAD_SECONDS = 300
#: All the bodies in memory may total this many times the size limit of one.
BODIES_AT_ONCE = 32


class Bodies:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._held = max_bytes, 0

    @asynccontextmanager
    async def receive(self, receive: Receive, declared_bytes: int) -> AsyncIterator[bytes]:
        """The body counts towards the total until the block ends."""
        self._check_size(declared_bytes)
        body, loop = bytearray(), asyncio.get_running_loop()
        deadline, more = loop.time() + UPLOAD_SECONDS, True
        try:
            while more:
                try:  # no timer for the first piece, which is usually the whole body
                    piece = receive()
                    message = await (
                        asyncio.wait_for(piece, deadline - loop.time()) if body else piece
                    )
                except asyncio.TimeoutError:
                    raise HttpError(
                        408, f"the body took over {UPLOAD_SECONDS} s to upload"
                    ) from None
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

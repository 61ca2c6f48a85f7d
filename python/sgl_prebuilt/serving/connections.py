"""Keeps connections within the limit on open files, and their headers within a size."""

import asyncio
import json
import logging
import resource
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from sgl_prebuilt.serving.errors import Refusal

#: For the listener's copies, the GPU's driver, and connections that are about to be turned away.
_SPARE_FILES, _FILES_PER_WORKER = 256, 8
_MAX_HEAD_BYTES = 64 * 2**10


def allow_open_files(clients: int, workers: int) -> int:
    """Raises the soft limit to the hard one. Returns how many connections then fit."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    spare = _SPARE_FILES + _FILES_PER_WORKER * workers
    room = max(hard - spare, hard // 8)
    if room < clients:
        logging.getLogger("sgl_prebuilt").warning(
            "the hard limit of %d open files leaves room for %d connections, and more get a 503; "
            "to serve the %d of --max-queued-requests, raise it to %d (ulimit -Hn, or LimitNOFILE)",
            *(hard, room, clients, clients + spare),
        )
    return room


class Connections:
    """Past the limit, the connection that has been longest in sending a request gets a 503.

    That is the newcomer if all the others are being served, so idle ones cannot lock anyone out.
    Left to run out of files, the event loop would close new connections without a word.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._open: set[_Connection] = set()
        self._unheard: dict[_Connection, None] = {}

    def protocol(self) -> type[asyncio.Protocol]:
        return type("Connection", (_Connection,), {"registry": self})

    def opened(self, connection: "_Connection") -> None:
        self._open.add(connection)
        self.awaits_request(connection)
        if len(self._open) > self.limit:
            message = f"the server's limit on open files allows {self.limit} connections; try again"
            next(iter(self._unheard)).turn_away(Refusal(503, message))

    def awaits_request(self, connection: "_Connection") -> None:
        self._unheard[connection] = None

    def has_request(self, connection: "_Connection") -> None:
        self._unheard.pop(connection, None)

    def closed(self, connection: "_Connection") -> None:
        self._open.discard(connection)
        self._unheard.pop(connection, None)


class _Connection(HttpToolsProtocol):
    """The `on_` methods are called by the HTTP parser, which would gather a header of any size."""

    registry: Connections
    _head_bytes = 0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.registry.opened(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.registry.closed(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > _MAX_HEAD_BYTES:
            message = f"the request's headers are larger than the limit of {_MAX_HEAD_BYTES} bytes"
            self.turn_away(Refusal(431, message))

    def on_message_begin(self) -> None:
        self.registry.awaits_request(self)
        super().on_message_begin()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        self.registry.has_request(self)
        super().on_message_complete()

    def turn_away(self, refusal: Refusal) -> None:
        self.registry.closed(self)
        if not self.transport.is_closing():
            body = json.dumps(refusal.body("/v1/"))  # the path is not known yet
            self.transport.write(
                f"HTTP/1.1 {refusal.status} {HTTPStatus(refusal.status).phrase}\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
                f"connection: close\r\n\r\n{body}".encode()
            )
            self.transport.close()

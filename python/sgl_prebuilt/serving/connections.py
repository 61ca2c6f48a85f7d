"""Limits the number of connections, by the limit on open files, and the size of HTTP headers."""

import asyncio
import json
import logging
import resource
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from sgl_prebuilt.serving.errors import HttpError

#: Kept for the listening sockets, the GPU driver, and connections that are about to be rejected.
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
    """Past the limit, the connection that has waited longest for a complete request gets a 503.

    So idle connections cannot lock others out. If all the others are being served, the new one is
    rejected. Without this limit, the event loop would run out of files and drop clients silently.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._open: set[_Connection] = set()
        self._waiting: dict[_Connection, None] = {}

    def protocol(self) -> type[asyncio.Protocol]:
        return type("Connection", (_Connection,), {"registry": self})

    def opened(self, connection: "_Connection") -> None:
        self._open.add(connection)
        self.awaits_request(connection)
        if len(self._open) > self.limit:
            message = f"the server's limit on open files allows {self.limit} connections; try again"
            next(iter(self._waiting)).reject(HttpError(503, message))

    def awaits_request(self, connection: "_Connection") -> None:
        if connection in self._open:
            self._waiting[connection] = None

    def has_request(self, connection: "_Connection") -> None:
        self._waiting.pop(connection, None)

    def closed(self, connection: "_Connection") -> None:
        self._open.discard(connection)
        self._waiting.pop(connection, None)


class _Connection(HttpToolsProtocol):
    """uvicorn's protocol, whose parser would otherwise buffer headers of any size."""

    registry: Connections
    _head_bytes = 0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.registry.opened(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.registry.closed(self)
        super().connection_lost(exc)

    def data_received(self, data: Any) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > _MAX_HEAD_BYTES:
            message = f"the request's headers are larger than the limit of {_MAX_HEAD_BYTES} bytes"
            self.reject(HttpError(431, message))

    def on_message_begin(self) -> None:
        self.registry.awaits_request(self)
        super().on_message_begin()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not self._answered:
            self.registry.has_request(self)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._answered:  # otherwise a pipelined request is next
            self.registry.awaits_request(self)

    @property
    def _answered(self) -> bool:
        """Whether the latest request has its answer. An error may be sent before the body ends."""
        return self.cycle is not None and self.cycle.response_complete

    def reject(self, error: HttpError) -> None:
        self.registry.closed(self)
        if not self.transport.is_closing():
            body = json.dumps(error.body("/v1/"))  # the path is not known yet
            self.transport.write(
                f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
                f"connection: close\r\n\r\n{body}".encode()
            )
            self.transport.close()

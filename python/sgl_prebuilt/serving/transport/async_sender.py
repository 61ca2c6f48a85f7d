"""Drives a Sender from the event loop, which must never wait for the GPU."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch import Tensor

from sgl_prebuilt.serving.transport.parcels import Parcel, Sender, UnmapPool


class AsyncSender:
    """Runs the Sender's methods in order on one thread, since any of them may block."""

    def __init__(self, sender: Sender) -> None:
        self._sender, self._thread = sender, ThreadPoolExecutor(1, "transport")

    def pack(self, tensor: Tensor, consumer: int) -> "asyncio.Future[Parcel]":
        return self._call(self._sender.pack, tensor, [consumer])

    def acknowledge(self, name: int, consumer: int) -> None:
        self._call(self._sender.acknowledge, name, consumer)

    def abandon(self, consumer: int) -> None:
        self._call(self._sender.abandon, consumer)

    def release_pool(self) -> "asyncio.Future[dict[int, UnmapPool]]":
        return self._call(self._sender.release_pool)

    def describe(self) -> dict[str, Any]:
        return self._sender.describe()

    def _call(self, method: Callable[..., Any], *arguments: Any) -> "asyncio.Future[Any]":
        return asyncio.get_running_loop().run_in_executor(self._thread, method, *arguments)

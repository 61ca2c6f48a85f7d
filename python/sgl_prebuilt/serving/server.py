"""Starts the front end and its workers, and drains them at a signal."""

import asyncio
import gc
import logging
import signal
import socket
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
import uvicorn

from sgl_prebuilt._version import __version__
from sgl_prebuilt.inference.checkpoint.config import read_config
from sgl_prebuilt.inference.checkpoint.files import locate
from sgl_prebuilt.inference.execution.placement import (
    choose_device,
    choose_dtype,
    choose_kv_cache_dtype,
)
from sgl_prebuilt.inference.requests.intake import Intake
from sgl_prebuilt.inference.requests.vision import SmolVlmTower
from sgl_prebuilt.serving.app import App
from sgl_prebuilt.serving.connections import Connections, allow_open_files
from sgl_prebuilt.serving.front_end import FrontEnd, Limits
from sgl_prebuilt.serving.parser_pool import ParserPool
from sgl_prebuilt.serving.parsing import ParseOptions
from sgl_prebuilt.serving.transport.async_sender import AsyncSender
from sgl_prebuilt.serving.transport.choice import Machine, choose_transport, describe_machine
from sgl_prebuilt.serving.transport.memory import memory_for
from sgl_prebuilt.serving.transport.parcels import Sender
from sgl_prebuilt.serving.workers.pool import Workers
from sgl_prebuilt.serving.workers.watchdog import Timeouts

_log = logging.getLogger("sgl_prebuilt")

#: After the drain timeout, how long clients have to receive their 503.
_GRACE_SECONDS = 2
_BACKLOG = 4096
#: uvloop accepts one connection per descriptor per loop iteration, which is too few under load.
_LISTENING_DESCRIPTORS = 32


@dataclass(frozen=True)
class ServerSettings:
    model: str
    served_model_name: str
    host: str
    port: int
    api_key: str | None
    dp_size: int
    device: str
    dtype: str
    feature_transport: str
    feature_pool_bytes: int
    drain_timeout: int
    timeouts: Timeouts
    limits: Limits
    refuse_unknown_keys: bool
    #: The rest of Engine's arguments.
    engine: dict[str, Any]


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # Server handles them, from before the workers start


class Server:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._listener = _bind(settings.host, settings.port)  # first, since it fails most often
        devices = _place_workers(settings.device, settings.dp_size)
        folder = locate(settings.model, weights=settings.engine["load_format"] == "auto")
        config = read_config(folder)
        dtype = choose_dtype(settings.dtype, config.prefers_fp16, devices[0])
        cache_dtype = choose_kv_cache_dtype(settings.engine["kv_cache_dtype"], dtype)
        context_length = settings.engine["context_length"]
        make_intake = partial(Intake, folder, config, context_length, dtype, devices[0])
        intake = make_intake()
        self._transport = choose_transport(
            settings.feature_transport,
            SmolVlmTower if intake.takes_images else None,
            describe_machine(devices[0], devices) if intake.takes_images else Machine(),
        )
        memory = memory_for(self._transport.transport, self._transport.fabric)
        self._sender = AsyncSender(Sender(memory, settings.feature_pool_bytes))
        arguments = {**settings.engine, "model_path": folder, "dtype": dtype}
        self._workers = Workers(devices, arguments, self._sender, settings.timeouts)
        limits = settings.limits
        options = ParseOptions(
            model=settings.served_model_name,
            dp_size=settings.dp_size,
            max_batch_size=min(limits.max_batch_size, limits.max_queued_requests),
            refuse_unknown_keys=settings.refuse_unknown_keys,
        )
        self._parsers = ParserPool(intake, make_intake, options)
        self._front_end = FrontEnd(options.model, intake, self._parsers, self._workers, limits)
        self._connections = Connections(allow_open_files(limits.max_queued_requests, len(devices)))
        self._model_info = {
            "model_path": settings.model,
            "tokenizer_path": settings.model,
            "served_model_name": settings.served_model_name,
            "model_type": config.family,
            "is_generation": True,
            "has_image_understanding": intake.takes_images,
            "context_length": intake.context_length,
            "dtype": str(dtype).removeprefix("torch."),
            "kv_cache_dtype": "auto" if cache_dtype is dtype else "fp8_e4m3",
            "quantization": (
                config.quantization.name if config.quantization else settings.engine["quantization"]
            ),
        }
        self._http = _Uvicorn(
            uvicorn.Config(
                App(self._front_end, self._model_info, self._describe, settings.api_key),
                http=self._connections.protocol(),
                lifespan="off",
                ws="none",
                proxy_headers=False,
                log_config=None,
                log_level="warning",
                access_log=False,
                backlog=_BACKLOG,
            )
        )

    async def run(self) -> None:
        starting, loop = asyncio.create_task(self._start()), asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._drain, starting)
        try:
            with suppress(asyncio.CancelledError):
                await starting
            if not self._http.should_exit:
                gc.freeze()  # or each full collection scans all of torch, and streams stall
                host, port = self._listener.getsockname()[:2]
                _log.info("serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
                copies = [self._listener.dup() for _ in range(_LISTENING_DESCRIPTORS - 1)]
                await self._http.serve([self._listener, *copies])
        finally:
            self._parsers.stop()
            await self._workers.stop()

    async def _start(self) -> None:
        intake = self._front_end.intake
        tower = asyncio.to_thread(lambda: intake.tower if intake.takes_images else None)
        intake.cache_tokens, _ = await asyncio.gather(self._workers.start(), tower)
        if intake.takes_images:
            _log.info("image features use the %s transport: %s", *self._transport[:2])

    def _drain(self, starting: asyncio.Task[None]) -> None:
        """Accepted requests get until the timeout, or until a second signal."""
        seconds = 0 if self._http.should_exit else self._settings.drain_timeout
        _log.info("shutting down; %d prompts have %d s to finish", self._front_end.queued, seconds)
        self._http.should_exit = True
        starting.cancel()
        self._workers.stop_restarting()
        asyncio.get_running_loop().call_later(seconds, self._give_up)

    def _give_up(self) -> None:
        self._front_end.closed = True
        self._workers.fail_all("the server is shutting down")
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._cut_off_stalled_clients)

    def _cut_off_stalled_clients(self) -> None:
        for connection in list(self._http.server_state.connections):
            connection.transport.abort()

    def _describe(self) -> dict[str, Any]:
        settings = self._settings
        return {
            **settings.engine,
            **self._model_info,
            **asdict(settings.limits),
            **settings.timeouts._asdict(),
            "max_connections": self._connections.limit,
            "version": __version__,
            "dp_size": settings.dp_size,
            "tp_size": 1,
            "max_total_num_tokens": self._front_end.intake.cache_tokens,
            "queued_requests": self._front_end.queued,
            "workers": self._workers.describe(),
            "feature_transport": self._transport.transport,
            "feature_pool": self._sender.describe(),
        }


def _place_workers(device: str, count: int) -> list[torch.device]:
    first = choose_device(device)
    if first.type == "cpu" or ":" in device:
        return [first] * count
    return [choose_device(f"cuda:{rank % torch.cuda.device_count()}") for rank in range(count)]


def _bind(host: str, port: int) -> socket.socket:
    """Clients that connect while the model loads are kept waiting."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        raise ValueError(f"cannot listen on {host} port {port}: {error}") from None

"""The front end's side of one worker process, from its start to its death."""

import asyncio
import itertools
import queue
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sgl_prebuilt.errors import Error
from sgl_prebuilt.serving import messages
from sgl_prebuilt.serving.channel import spawn
from sgl_prebuilt.serving.errors import Refusal
from sgl_prebuilt.serving.generation import Output
from sgl_prebuilt.serving.transport.parcels import Sender

_EXIT_SECONDS = 2


class WorkerLink:
    """Its methods run on the event loop. Two threads read and write, so the loop never waits."""

    _serials = itertools.count()

    def __init__(self, rank: int, start: messages.Start, sender: Sender) -> None:
        self.rank, self._sender = rank, sender
        #: The transport's name for this process, which a successor does not inherit.
        self.serial = next(self._serials)
        self.outputs: dict[int, Output] = {}
        self.used_pages = 0
        self._loop = asyncio.get_running_loop()
        self._started: asyncio.Future[Any] = self._loop.create_future()
        self.ended = asyncio.Event()
        self.process, self._channel = spawn("sgl_prebuilt.serving.worker")
        self._outbox: queue.SimpleQueue[tuple[Any, int | None] | None] = queue.SimpleQueue()
        self._writer = _start_thread(self._write)
        _start_thread(self._read)
        self.send(start)

    @property
    def ready(self) -> bool:
        running = self._started.done() and not self.ended.is_set()
        return running and isinstance(self._started.result(), messages.Ready)

    async def wait_until_ready(self) -> messages.Ready:
        answer = await asyncio.shield(self._started)
        if not isinstance(answer, messages.Ready):
            raise Error(f"worker {self.rank} cannot start: {answer.reason}")
        return answer

    def send(self, message: Any, descriptor: int | None = None) -> None:
        self._outbox.put((message, descriptor))

    def fail_all(self, reason: str) -> None:
        for output in self.outputs.values():
            output.generation.fail(Refusal(503, reason))

    def _write(self) -> None:
        with suppress(OSError):  # it has died, which the reader reports
            while True:
                # All that has gathered, since after each write a busy loop keeps the GIL for 5 ms.
                items = [self._outbox.get() for _ in range(self._outbox.qsize() or 1)]
                if None in items:
                    return
                self._channel.send_all(list(filter(None, items)))

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._loop.call_soon_threadsafe(self._handle, self._channel.receive()[0])
        self._outbox.put(None)
        self._writer.join()
        self._channel.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_SECONDS)  # for its own status, if it is on its way out
        self.process.kill()
        self.process.wait()  # only now is it sure to have stopped reading the pool
        self._loop.call_soon_threadsafe(self._end)

    def _handle(self, message: Any) -> None:
        if isinstance(message, messages.Progress):
            self.used_pages = message.used_pages
            for key, ids, text, finish, cached in message.deltas:
                if output := self.outputs.pop(key, None) if finish else self.outputs.get(key):
                    output.extend(ids, text, finish, cached)
        elif isinstance(message, messages.Acknowledge):
            self._sender.acknowledge(message.name, self.serial)
        elif isinstance(message, messages.Rejected):
            if output := self.outputs.pop(message.key, None):
                output.generation.fail(Refusal(503, message.reason))
        else:
            self._started.set_result(message)

    def _end(self) -> None:
        status = f"it ended with status {self.process.returncode}"
        if not self._started.done():
            self._started.set_result(messages.CannotStart(status))
        self.ended.set()
        self.fail_all(f"worker {self.rank} died ({status}) and is being restarted; try again")
        self.outputs, self.used_pages = {}, 0
        self._sender.abandon(self.serial)


def _start_thread(function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread

"""The front end's side of one worker process, from its start to its death."""

import asyncio
import itertools
import os
import queue
import subprocess
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sgl_prebuilt.errors import Error
from sgl_prebuilt.serving.channel import spawn
from sgl_prebuilt.serving.errors import HttpError
from sgl_prebuilt.serving.generation import Output
from sgl_prebuilt.serving.transport.async_sender import AsyncSender
from sgl_prebuilt.serving.workers import messages, watchdog

_EXIT_SECONDS = 2


class WorkerLink:
    """Its methods run on the event loop. Two threads read and write, so the loop never waits."""

    _serials = itertools.count()

    def __init__(
        self, rank: int, start: messages.Start, sender: AsyncSender, timeouts: watchdog.Timeouts
    ) -> None:
        self.rank, self._sender = rank, sender
        #: Identifies this process to the feature transport. A replacement gets a new number.
        self.serial = next(self._serials)
        self.outputs: dict[int, Output] = {}
        self.used_pages = 0
        self.last_progress = 0.0
        #: Why the watchdog killed it, if it did.
        self.hang: str | None = None
        self._loop = asyncio.get_running_loop()
        self._started: asyncio.Future[Any] = self._loop.create_future()
        self._flushes: deque[asyncio.Future[bool]] = deque()
        self.ended = asyncio.Event()
        ours, theirs = os.pipe()
        try:
            self.process, self._channel = spawn("sgl_prebuilt.serving.workers.process", theirs)
        except OSError:
            os.close(ours)
            raise
        finally:
            os.close(theirs)
        self._watchdog = watchdog.Watchdog(self.process.pid, ours, timeouts)
        self._timer = self._loop.call_later(watchdog.TICK_SECONDS, self._watch)
        self._outbox: queue.SimpleQueue[tuple[Any, int | None] | None] = queue.SimpleQueue()
        self._writer = _start_thread(self._write)
        _start_thread(self._read)
        self.send(start)

    @property
    def state(self) -> str:
        if self.hang or self.ended.is_set():
            return "dead"
        if self._watchdog.silent >= watchdog.SUSPECT_SECONDS:
            return "unresponsive"
        if not self._started.done():
            return "starting"
        if not isinstance(self._started.result(), messages.Ready):
            return "dead"
        return "slow" if self._watchdog.stalled > watchdog.SUSPECT_SECONDS else "running"

    @property
    def ready(self) -> bool:
        return self.state in ("running", "slow")

    @property
    def cause_of_death(self) -> str:
        if self.hang:
            return f"stopped answering ({self.hang})"
        return f"died (it ended with status {self.process.returncode})"

    async def wait_until_ready(self) -> messages.Ready:
        answer = await asyncio.shield(self._started)
        if not isinstance(answer, messages.Ready):
            raise Error(f"worker {self.rank} cannot start: {answer.reason}")
        return answer

    def send(self, message: Any, descriptor: int | None = None) -> None:
        self._outbox.put((message, descriptor))

    def flush_cache(self) -> "asyncio.Future[bool]":
        """False if it had requests to run, and so kept its cache."""
        self._flushes.append(self._loop.create_future())
        self.send(messages.Flush())
        return asyncio.shield(self._flushes[-1])

    def fail_all(self, reason: str) -> None:
        for output in self.outputs.values():
            output.generation.fail(HttpError(503, reason))

    def _watch(self) -> None:
        if self._started.done() and not self._watchdog.stalled:
            self.send(messages.Ping())
        self.hang = self._watchdog.tick(starting=not self._started.done())
        if self.hang:
            self.process.kill()
            self._give_up(self.hang)  # now, since a process stuck in a driver is slow to die
        else:
            self._timer = self._loop.call_later(watchdog.TICK_SECONDS, self._watch)

    def _write(self) -> None:
        with suppress(OSError):  # the worker has died, which `_read` reports
            while True:
                # Send all that is queued at once: after each write, this thread may wait 5 ms to
                # get the GIL back from a busy event loop.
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
            self.process.wait(_EXIT_SECONDS)  # to get its real exit status, if it is exiting
        self.process.kill()
        self.process.wait()  # only then can its slices of the feature pool be reused
        self._loop.call_soon_threadsafe(self._end)

    def _handle(self, message: Any) -> None:
        if self.hang:
            return
        self._watchdog.answered()
        if isinstance(message, messages.Progress):
            self.used_pages, self.last_progress = message.used_pages, self._loop.time()
            for key, ids, text, finish, cached, scores in message.deltas:
                if output := self.outputs.pop(key, None) if finish else self.outputs.get(key):
                    output.extend(ids, text, finish, cached, scores)
        elif isinstance(message, messages.Acknowledge):
            self._sender.acknowledge(message.name, self.serial)
        elif isinstance(message, messages.Rejected):
            if output := self.outputs.pop(message.key, None):
                output.generation.fail(HttpError(message.status, message.reason))
        elif isinstance(message, messages.Flushed):
            self._flushes.popleft().set_result(message.done)
        elif isinstance(message, messages.Ready | messages.CannotStart):
            self._started.set_result(message)

    def _end(self) -> None:
        self._timer.cancel()
        self._watchdog.close()
        self._sender.abandon(self.serial)
        self.ended.set()
        self._give_up(f"it ended with status {self.process.returncode}")

    def _give_up(self, cause: str) -> None:
        if not self._started.done():
            self._started.set_result(messages.CannotStart(cause))
        self.fail_all(f"worker {self.rank} {self.cause_of_death} and is being restarted; try again")
        self.outputs, self.used_pages = {}, 0
        while self._flushes:
            self._flushes.pop().set_result(True)  # its cache has gone with it


def _start_thread(function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread

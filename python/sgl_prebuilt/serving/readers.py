"""Reads each body where it can hold up nobody else: on the loop, in a thread or in a process."""

import asyncio
import gc
import logging
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from sgl_prebuilt.inference.requests.intake import Intake
from sgl_prebuilt.serving.channel import Channel, parent_channel, spawn
from sgl_prebuilt.serving.errors import Refusal
from sgl_prebuilt.serving.reading import Asked, Rules, Unread, read

#: A smaller body is read on the event loop, which is quicker than a thread's round trip.
SMALL_BODY = 16 * 2**10
#: A larger body is read in a process. Parsing it, and even freeing it, would hold the GIL for long.
LARGE_BODY = 2**20
_THREADS, _PROCESSES = 4, 2
READ_SECONDS = 120


class Readers:
    def __init__(self, intake: Intake, make_intake: Callable[[], Intake], rules: Rules) -> None:
        self._intake, self._rules = intake, rules
        self._threads = ThreadPoolExecutor(_THREADS, "reader")
        self._processes = [_ReaderProcess(make_intake, rules) for _ in range(_PROCESSES)]
        # Last in, first out, so that the second one starts only when the first is busy.
        self._idle: asyncio.LifoQueue[_ReaderProcess] = asyncio.LifoQueue()
        for process in self._processes:
            self._idle.put_nowait(process)

    async def read(self, unread: Unread) -> Asked:
        if len(unread.body) < SMALL_BODY:
            return read(unread, self._intake, self._rules)
        if len(unread.body) <= LARGE_BODY:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(
                self._threads, read, unread, self._intake, self._rules
            )
        process = await self._idle.get()
        try:
            return await process.read(unread, self._intake.cache_tokens)
        finally:
            self._idle.put_nowait(process)

    def stop(self) -> None:
        for process in self._processes:
            process.stop()


class _ReaderProcess:
    """Started at its first body. It is killed if the client leaves, since nothing else stops it."""

    def __init__(self, make_intake: Callable[[], Intake], rules: Rules) -> None:
        self._make_intake, self._rules = make_intake, rules
        self._running: tuple[subprocess.Popen[bytes], Channel] | None = None
        self._thread = ThreadPoolExecutor(1, "reader-process")

    async def read(self, unread: Unread, cache_tokens: int) -> Asked:
        if self._running and self._running[0].poll() is not None:
            self.stop()
        try:
            if self._running is None:
                self._running = spawn(__name__)
                self._running[1].send((self._make_intake, cache_tokens, self._rules))
            loop = asyncio.get_running_loop()
            asking = loop.run_in_executor(self._thread, _ask, self._running[1], unread)
            answer = await asyncio.wait_for(asking, READ_SECONDS)
        except asyncio.CancelledError:
            self.stop()
            raise
        except asyncio.TimeoutError:
            self.stop()
            raise Refusal(413, f"reading the body took over {READ_SECONDS} s") from None
        except (EOFError, OSError):
            self.stop()
            raise Refusal(503, "the process that was reading the body died; try again") from None
        if isinstance(answer, Refusal):
            raise answer
        return answer

    def stop(self) -> None:
        if self._running:
            (process, channel), self._running = self._running, None
            process.kill()
            self._thread.submit(channel.close)  # once that thread has stopped using it
            self._thread.submit(process.wait)


def _ask(channel: Channel, unread: Unread) -> Asked | Refusal:
    channel.send(unread)
    answer: Asked | Refusal = channel.receive()[0]
    return answer


def _answer(unread: Unread, intake: Intake, rules: Rules) -> Asked | Refusal:
    gc.disable()  # JSON has no cycles, and looking for them takes most of a wide body's time
    try:
        return read(unread, intake, rules)
    except Refusal as refusal:
        return Refusal(*refusal.args)  # without its traceback, which holds the parsed body
    finally:
        gc.enable()


def main() -> None:
    logging.getLogger("sgl_prebuilt").setLevel(logging.ERROR)  # the front end warns, and only once
    channel = parent_channel()
    with suppress(EOFError, ConnectionError):
        make_intake, cache_tokens, rules = channel.receive()[0]
        intake = make_intake()
        intake.cache_tokens = cache_tokens
        while True:
            channel.send(_answer(channel.receive()[0], intake, rules))


if __name__ == "__main__":
    main()

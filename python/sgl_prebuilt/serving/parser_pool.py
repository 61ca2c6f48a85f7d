"""Parses a body on the event loop, in a thread or in a process, by size, so it stalls nobody."""

import asyncio
import gc
import logging
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from sgl_prebuilt.inference.requests.intake import Intake
from sgl_prebuilt.serving.channel import Channel, parent_channel, spawn
from sgl_prebuilt.serving.errors import HttpError
from sgl_prebuilt.serving.parsing import ParsedRequest, ParseOptions, RawRequest, parse_request

#: A smaller body is parsed on the event loop, which is quicker than a thread's round trip.
SMALL_BODY = 16 * 2**10
#: A larger body is parsed in a process: parsing it, or even freeing it, holds the GIL too long.
LARGE_BODY = 2**20
_THREADS, _PROCESSES = 4, 2
PARSE_SECONDS = 120


class ParserPool:
    def __init__(
        self, intake: Intake, make_intake: Callable[[], Intake], options: ParseOptions
    ) -> None:
        self._intake, self._options = intake, options
        self._threads = ThreadPoolExecutor(_THREADS, "parser")
        self._processes = [_ParserProcess(make_intake, options) for _ in range(_PROCESSES)]
        # Last in, first out, so that the second one starts only when the first is busy.
        self._idle: asyncio.LifoQueue[_ParserProcess] = asyncio.LifoQueue()
        for process in self._processes:
            self._idle.put_nowait(process)

    async def parse(self, raw: RawRequest) -> ParsedRequest:
        if len(raw.body) < SMALL_BODY:
            return parse_request(raw, self._intake, self._options)
        if len(raw.body) <= LARGE_BODY:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(
                self._threads, parse_request, raw, self._intake, self._options
            )
        process = await self._idle.get()
        try:
            return await process.parse(raw, self._intake.cache_tokens)
        finally:
            self._idle.put_nowait(process)

    def stop(self) -> None:
        for process in self._processes:
            process.stop()


class _ParserProcess:
    """Starts on first use. If the client disconnects it is killed, since parsing cannot pause."""

    def __init__(self, make_intake: Callable[[], Intake], options: ParseOptions) -> None:
        self._make_intake, self._options = make_intake, options
        self._running: tuple[subprocess.Popen[bytes], Channel] | None = None
        self._thread = ThreadPoolExecutor(1, "parser-process")

    async def parse(self, raw: RawRequest, cache_tokens: int) -> ParsedRequest:
        if self._running and self._running[0].poll() is not None:
            self.stop()
        try:
            if self._running is None:
                self._running = spawn(__name__)
                self._running[1].send((self._make_intake, cache_tokens, self._options))
            loop = asyncio.get_running_loop()
            asking = loop.run_in_executor(self._thread, _ask, self._running[1], raw)
            answer = await asyncio.wait_for(asking, PARSE_SECONDS)
        except asyncio.CancelledError:
            self.stop()
            raise
        except asyncio.TimeoutError:
            self.stop()
            raise HttpError(
                413, f"parsing the body took over {PARSE_SECONDS} s; split it"
            ) from None
        except (EOFError, OSError):
            self.stop()
            raise HttpError(503, "the process that was parsing the body died; try again") from None
        if isinstance(answer, HttpError):
            raise answer
        return answer

    def stop(self) -> None:
        if self._running:
            (process, channel), self._running = self._running, None
            process.kill()
            self._thread.submit(channel.close)  # once that thread has stopped using it
            self._thread.submit(process.wait)


def _ask(channel: Channel, raw: RawRequest) -> ParsedRequest | HttpError:
    channel.send(raw)
    answer: ParsedRequest | HttpError = channel.receive()[0]
    return answer


def _answer(raw: RawRequest, intake: Intake, options: ParseOptions) -> ParsedRequest | HttpError:
    gc.disable()  # JSON has no cycles, and with millions of objects the GC dominates the time
    try:
        return parse_request(raw, intake, options)
    except HttpError as error:
        return HttpError(*error.args)  # without its traceback, which holds the parsed body
    finally:
        gc.enable()


def main() -> None:
    logging.getLogger("sgl_prebuilt").setLevel(logging.ERROR)  # warnings are left to the front end
    channel = parent_channel()
    with suppress(EOFError, ConnectionError):
        make_intake, cache_tokens, options = channel.receive()[0]
        intake = make_intake()
        intake.cache_tokens = cache_tokens
        while True:
            channel.send(_answer(channel.receive()[0], intake, options))


if __name__ == "__main__":
    main()

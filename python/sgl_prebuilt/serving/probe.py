"""/health_generate: whether the workers really produce tokens."""

import asyncio

from sgl_prebuilt.serving.errors import HttpError
from sgl_prebuilt.serving.front_end import FrontEnd
from sgl_prebuilt.serving.parsing import RawRequest

PROBE_SECONDS = 20
_BODY = b'{"input_ids": [0], "sampling_params": {"max_new_tokens": 1, "temperature": 0}}'


class Probe:
    """Concurrent callers share one request: the route needs no API key, so it must stay cheap."""

    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end = front_end
        self._running: asyncio.Task[str | None] | None = None

    async def failure(self) -> str | None:
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._run())
        return await asyncio.shield(self._running)

    async def _run(self) -> str | None:
        """Returns why the check failed. In a busy server, any request's token counts as success."""
        since, token = asyncio.get_running_loop().time(), asyncio.create_task(self._generate())
        try:
            for _ in range(PROBE_SECONDS):
                await asyncio.wait([token], timeout=1)
                error = token.result() if token.done() else None
                if token.done() and not (error and error.status == 429):
                    return str(error) if error else None
                if error:
                    await asyncio.sleep(1)
                if self._front_end.workers.last_progress > since:
                    return None
            return f"no worker produced a token in {PROBE_SECONDS} s"
        finally:
            token.cancel()

    async def _generate(self) -> HttpError | None:
        try:
            parsed = await self._front_end.parse(RawRequest("/generate", _BODY, None))
            with self._front_end.new_generation() as generation:
                await self._front_end.submit(parsed, generation)
                await generation.wait()
        except HttpError as error:
            return error
        return None

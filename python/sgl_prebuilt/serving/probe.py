"""/health_generate: whether the workers really produce tokens."""

import asyncio
import json

from sgl_prebuilt.serving.errors import Refusal
from sgl_prebuilt.serving.front_end import FrontEnd
from sgl_prebuilt.serving.reading import Unread

PROBE_SECONDS = 20
_BODY = {"input_ids": [0], "sampling_params": {"max_new_tokens": 1, "temperature": 0}}


class Probe:
    """Callers that come together share one token, since they need no API key."""

    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end = front_end
        self._running: asyncio.Task[str | None] | None = None

    async def failure(self) -> str | None:
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._run())
        return await asyncio.shield(self._running)

    async def _run(self) -> str | None:
        """In a busy server the token waits its turn, so another request's is as good."""
        since, token = asyncio.get_running_loop().time(), asyncio.create_task(self._generate())
        try:
            for _ in range(PROBE_SECONDS):
                await asyncio.wait([token], timeout=1)
                refusal = token.result() if token.done() else None
                if token.done() and not (refusal and refusal.status == 429):
                    return str(refusal) if refusal else None
                if refusal:
                    await asyncio.sleep(1)
                if self._front_end.workers.last_progress > since:
                    return None
            return f"no worker produced a token in {PROBE_SECONDS} s"
        finally:
            token.cancel()

    async def _generate(self) -> Refusal | None:
        try:
            asked = await self._front_end.read(
                Unread("/generate", json.dumps(_BODY).encode(), None)
            )
            async with self._front_end.generate(asked) as generation:
                async for _ in generation.changes():
                    pass
        except Refusal as refusal:
            return refusal
        return None

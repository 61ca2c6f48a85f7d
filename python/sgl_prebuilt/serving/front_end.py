"""Takes a request from its bytes to the workers, within the limits."""

import asyncio
import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass

import torch

from sgl_prebuilt.inference.requests.intake import Checked, Intake
from sgl_prebuilt.inference.requests.prompts import Prompt, Prompts
from sgl_prebuilt.inference.requests.request import ImageFeatures
from sgl_prebuilt.serving.errors import Refusal
from sgl_prebuilt.serving.generation import Generation, Output
from sgl_prebuilt.serving.readers import Readers
from sgl_prebuilt.serving.reading import Asked, Unread, blaming_client
from sgl_prebuilt.serving.workers.messages import Job
from sgl_prebuilt.serving.workers.pool import Workers

_MAX_LOGGED_KEYS = 1000


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int
    max_batch_size: int
    max_queued_requests: int


class FrontEnd:
    def __init__(
        self, model: str, intake: Intake, readers: Readers, workers: Workers, limits: Limits
    ) -> None:
        self.model, self.intake, self.workers, self.limits = model, intake, workers, limits
        self.closed = False
        self._readers = readers
        self._awaiting_tower = 0
        self._logged_keys: set[str] = set()
        # One at a time bounds the memory of decoded images, and of the tower.
        self._vision = ThreadPoolExecutor(1, "vision")
        self._stream: torch.cuda.Stream | None = None

    @property
    def queued(self) -> int:
        """A finished prompt leaves the queue, whether or not its client has read the answer."""
        return self._awaiting_tower + self.workers.prompts

    def require_room(self, prompts: int = 1) -> None:
        if self.queued + prompts > self.limits.max_queued_requests:
            limit = self.limits.max_queued_requests
            raise Refusal(429, f"the queue is full: the limit is {limit} prompts; try again")

    async def read(self, unread: Unread) -> Asked:
        asked = await self._readers.read(unread)
        for key in asked.ignored_keys:
            if key not in self._logged_keys and len(self._logged_keys) < _MAX_LOGGED_KEYS:
                self._logged_keys.add(key)
                logging.getLogger("sgl_prebuilt").warning(
                    "ignoring the unknown request key %r", key
                )
        return asked

    @asynccontextmanager
    async def generate(self, asked: Asked) -> AsyncIterator[Generation]:
        """However the caller leaves, its prompts stop and their pages are returned."""
        generation = Generation()
        try:
            await self._submit(asked, generation)
            yield generation
        finally:
            for output in generation.outputs:
                self.workers.withdraw(output)

    async def _submit(self, asked: Asked, generation: Generation) -> None:
        count = len(asked.prompts)
        self.require_room(count)
        self._awaiting_tower += count
        try:
            jobs = [await self._finish_checking(asked, index) for index in range(count)]
        finally:
            self._awaiting_tower -= count
        if self.closed:
            raise Refusal(503, "the server is shutting down")
        for index, (name, (job, images)) in enumerate(zip(asked.ids, jobs, strict=True)):
            generation.outputs.append(Output(generation, index, name, len(job.ids)))
            self.workers.submit(generation.outputs[-1], job, images, asked.rank)

    async def _finish_checking(self, asked: Asked, index: int) -> tuple[Job, ImageFeatures | None]:
        """One prompt at a time, so that other requests' images take turns with a batch's."""
        prompt = asked.prompts[index]
        if isinstance(prompt, Job):
            return prompt, None
        with blaming_client(f"prompt {index}: " if asked.batched else ""):
            loop = asyncio.get_running_loop()
            checked = await loop.run_in_executor(self._vision, self._run_tower, prompt)
        return Job.of(checked), checked.images

    def _run_tower(self, prompt: Prompt) -> Checked:
        prompts = Prompts([prompt], batched=False)
        if self.intake.device.type != "cuda":
            return self.intake.check(prompts)[0]
        # On a stream of its own, or the transport's copy of features would wait behind the tower.
        self._stream = self._stream or torch.cuda.Stream(self.intake.device)
        with torch.cuda.stream(self._stream):
            (checked,) = self.intake.check(prompts)
        self._stream.synchronize()
        return checked

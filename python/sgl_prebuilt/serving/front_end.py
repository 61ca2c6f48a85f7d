"""Takes a request from its bytes to the workers, within the limits."""

import asyncio
import re
import uuid
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from sgl_prebuilt.errors import CheckpointError
from sgl_prebuilt.inference.intake import Checked, Intake
from sgl_prebuilt.inference.prompts import Prompts, check_rank, normalise
from sgl_prebuilt.serving.errors import Refusal
from sgl_prebuilt.serving.fields import Fields, log_unknown_key
from sgl_prebuilt.serving.generation import Generation, Output
from sgl_prebuilt.serving.protocol import Exchange
from sgl_prebuilt.serving.workers import Workers

Result = TypeVar("Result")

MAX_REQUEST_IMAGES = 64
#: A worker compares the stop strings with a stream's text at every report.
MAX_STOPS, MAX_STOP_LENGTH = 64, 256
#: A smaller body is read on the event loop, which is quicker than a thread's round trip.
_SMALL_BODY = 16 * 2**10


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int
    max_batch_size: int
    max_queued_requests: int


class Asked(NamedTuple):
    exchange: Exchange
    prompts: Prompts
    stream: bool
    ids: list[str]


class FrontEnd:
    def __init__(self, model: str, intake: Intake, workers: Workers, limits: Limits) -> None:
        self.model, self.intake, self.workers, self.limits = model, intake, workers, limits
        self.queued = 0
        self.closed = False
        # One at a time bounds the memory of decoded images, and of the tower.
        self._vision = ThreadPoolExecutor(1, "vision")
        self._stream: torch.cuda.Stream | None = None

    def require_room(self, prompts: int = 1) -> None:
        if self.queued + prompts > self.limits.max_queued_requests:
            limit = self.limits.max_queued_requests
            raise Refusal(429, f"the queue is full: the limit is {limit} prompts; try again")

    @asynccontextmanager
    async def generate(
        self, route: type[Exchange], body: bytes, header: str | None
    ) -> AsyncIterator[tuple[Asked, Generation]]:
        """However the caller leaves, its prompts stop and their pages are returned."""
        generation, inline = Generation(), len(body) < _SMALL_BODY
        asked = await _blaming_client(partial(self._read, route, body, header), inline)
        items = asked.prompts.items
        self.require_room(len(items))
        self.queued += len(items)
        try:
            has_images = any(item.images for item in items)
            checked = await _blaming_client(
                partial(self._check_images if has_images else self.intake.check, asked.prompts),
                inline and not has_images,
                self._vision if has_images else None,
            )
            if self.closed:
                raise Refusal(503, "the server is shutting down")
            for index, (item, name, one) in enumerate(zip(items, asked.ids, checked, strict=True)):
                generation.outputs.append(Output(generation, index, name, len(one.ids)))
                self.workers.submit(generation.outputs[-1], one, item.rank)
            del checked, one  # their features would stay on the GPU until the answer is whole
            yield asked, generation
        finally:
            self.queued -= len(items)
            for output in generation.outputs:
                self.workers.withdraw(output)

    def _read(self, route: type[Exchange], body: bytes, header: str | None) -> Asked:
        fields = Fields.parse(body)
        exchange = route(fields, self.intake, self.model)
        stream, rid = fields.take_flag("stream"), fields.take("rid")
        ranks = {key: fields.take(key) for key in ("routed_dp_rank", "data_parallel_rank")}
        if header is not None:
            ranks["routed_dp_rank"] = _header_rank(header, len(self.workers))
        fields.finish()
        self._check_batch(exchange.input_ids if exchange.prompt is None else exchange.prompt)
        prompts = normalise(
            exchange.prompt,
            exchange.input_ids,
            exchange.sampling_params,
            image_data=exchange.image_data,
            dp_size=len(self.workers),
            on_unknown_key=log_unknown_key,
            **ranks,
        )
        _check_prompts(prompts)
        return Asked(exchange, prompts, stream, _request_ids(rid, prompts))

    def _check_images(self, prompts: Prompts) -> list[Checked]:
        if self.intake.device.type != "cuda":
            return self.intake.check(prompts)
        # On a stream of its own, or the event loop's copy of features would wait behind the tower.
        self._stream = self._stream or torch.cuda.Stream(self.intake.device)
        with torch.cuda.stream(self._stream):
            checked = self.intake.check(prompts)
        self._stream.synchronize()
        return checked

    def _check_batch(self, given: Any) -> None:
        limit = min(self.limits.max_batch_size, self.limits.max_queued_requests)
        if isinstance(given, list) and len(given) > limit and isinstance(given[0], str | list):
            raise ValueError(f"the batch has {len(given)} prompts, and the limit is {limit}")


async def _blaming_client(
    function: Callable[[], Result], inline: bool, executor: Executor | None = None
) -> Result:
    try:
        if inline:
            return function()
        return await asyncio.get_running_loop().run_in_executor(executor, function)
    except (ValueError, TypeError, CheckpointError) as error:
        raise Refusal(400, str(error)) from None
    except RecursionError:
        raise Refusal(400, "the body is nested too deeply") from None
    except torch.OutOfMemoryError:
        raise Refusal(503, "the GPU has no memory left for the images; try again") from None


def _check_prompts(prompts: Prompts) -> None:
    if not prompts.items:
        raise ValueError("the batch is empty")
    if sum(len(item.images) for item in prompts.items) > MAX_REQUEST_IMAGES:
        raise ValueError(f"a request takes at most {MAX_REQUEST_IMAGES} images")
    for stops in (item.params.stop for item in prompts.items):
        if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
            raise ValueError(
                f"stop takes at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters"
            )


def _header_rank(header: str, dp_size: int) -> int:
    rank = int(header) if re.fullmatch(r"-?[0-9]{1,9}", header) else header
    return check_rank("X-Data-Parallel-Rank", rank, dp_size)


def _request_ids(rid: Any, prompts: Prompts) -> list[str]:
    count = len(prompts.items)
    if rid is None:
        return [uuid.uuid4().hex for _ in range(count)]
    if isinstance(rid, str):
        rid = [f"{rid[:256]}_{index}" for index in range(count)] if prompts.batched else [rid]
    if not isinstance(rid, list) or len(rid) != count or not all(isinstance(r, str) for r in rid):
        raise TypeError(f"rid must be a string, or a list of {count} of them")
    return rid

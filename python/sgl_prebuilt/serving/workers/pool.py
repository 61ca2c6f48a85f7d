"""Keeps a worker running for each rank, and assigns prompts to them."""

import asyncio
import itertools
import logging
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from sgl_prebuilt.errors import Error
from sgl_prebuilt.inference.requests.request import ImageFeatures
from sgl_prebuilt.serving.errors import HttpError
from sgl_prebuilt.serving.generation import Output
from sgl_prebuilt.serving.transport.async_sender import AsyncSender
from sgl_prebuilt.serving.transport.parcels import Parcel, UnmapPool
from sgl_prebuilt.serving.workers import messages
from sgl_prebuilt.serving.workers.link import WorkerLink
from sgl_prebuilt.serving.workers.watchdog import Timeouts

_log = logging.getLogger("sgl_prebuilt")

_LONGEST_RESTART_PAUSE = 30.0
#: A killed process that is stuck in the kernel may never end.
_STOP_SECONDS = 30.0
#: After this long without an image, the transport's pool is given back to the GPU.
IDLE_POOL_SECONDS = 30.0


class Workers:
    def __init__(
        self,
        devices: list[torch.device],
        engine_arguments: dict[str, Any],
        sender: AsyncSender,
        timeouts: Timeouts,
    ) -> None:
        self._devices, self._arguments = devices, engine_arguments
        self._sender, self._timeouts = sender, timeouts
        self._links: list[WorkerLink] = []
        self._restarts = [0] * len(devices)
        self._supervisors: list[asyncio.Task[None]] = []
        self._keys, self._turns = itertools.count(), itertools.count()
        self._placed: dict[Output, tuple[WorkerLink, int]] = {}
        self._idle_timer: asyncio.TimerHandle | None = None

    def __len__(self) -> int:
        return len(self._devices)

    @property
    def any_ready(self) -> bool:
        return any(link.ready for link in self._links)

    @property
    def prompts(self) -> int:
        """How many prompts are waiting or running."""
        return sum(len(link.outputs) for link in self._links)

    @property
    def last_progress(self) -> float:
        """When any of them last reported tokens, by the event loop's clock."""
        return max(link.last_progress for link in self._links)

    async def start(self) -> int:
        """Starts the workers. Returns the size of the smallest KV cache, in tokens."""
        for rank in range(len(self)):
            self._links.append(self._spawn(rank, self._arguments))
        answers = await asyncio.gather(*map(self._first_start, range(len(self))))
        for rank, answer in enumerate(answers):
            place = f"{self._devices[rank]} with {answer.cache_tokens} tokens of cache"
            _log.info("worker %d runs on %s; %s", rank, place, answer.prefill)
            # A replacement must get the same cache size, since requests are checked against it.
            arguments = {**self._arguments, "max_total_tokens": answer.cache_tokens}
            self._supervisors.append(asyncio.create_task(self._supervise(rank, arguments)))
        return min(answer.cache_tokens for answer in answers)

    def stop_restarting(self) -> None:
        for supervisor in self._supervisors:
            supervisor.cancel()

    def fail_all(self, reason: str) -> None:
        for link in self._links:
            link.fail_all(reason)

    async def stop(self) -> None:
        self.stop_restarting()
        for link in self._links:
            link.process.kill()  # it holds nothing worth saving
        with suppress(asyncio.TimeoutError):
            ends = asyncio.gather(*(link.ended.wait() for link in self._links))
            await asyncio.wait_for(ends, _STOP_SECONDS)

    def submit(
        self, output: Output, job: messages.Job, images: ImageFeatures | None, rank: int | None
    ) -> None:
        link, key = self._choose(rank), next(self._keys)
        output.rank, link.outputs[key], self._placed[output] = link.rank, output, (link, key)
        message = messages.Submit(key, job)
        if images is None:
            link.send(message)
        else:
            packing = self._sender.pack(images.rows, link.serial)
            packing.add_done_callback(partial(self._send_packed, link, message, images))

    def withdraw(self, output: Output) -> None:
        """Aborts the output's prompt, if it is still waiting or running."""
        if output in self._placed:
            link, key = self._placed.pop(output)
            if link.outputs.pop(key, None):
                link.send(messages.Abort(key))

    async def flush_caches(self) -> bool:
        """False while any prompt waits or runs. A worker that is starting has no cache yet."""
        for link in self._links:
            if link.state == "unresponsive":
                raise HttpError(503, f"worker {link.rank} is not answering; try again")
        if self.prompts:
            return False
        return all(await asyncio.gather(*(k.flush_cache() for k in self._links if k.ready)))

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                "dp_rank": link.rank,
                "device": str(self._devices[link.rank]),
                "pid": link.process.pid,
                "ready": link.ready,
                "state": link.state,
                "restarts": self._restarts[link.rank],
                "requests": len(link.outputs),
                "used_pages": link.used_pages,
            }
            for link in self._links
        ]

    def _choose(self, rank: int | None) -> WorkerLink:
        links = self._links if rank is None else [self._links[rank]]
        # A "slow" worker may be hanging, so it is used only if no other is running.
        ready = [k for k in links if k.state == "running"] or [k for k in links if k.ready]
        if not ready:
            who = "every worker" if rank is None else f"worker {rank}"
            silent = any(link.state == "unresponsive" for link in links)
            what = "has stopped answering" if silent else "is being restarted"
            raise HttpError(503, f"{who} {what}; try again")
        turn = next(self._turns) % len(ready) if rank is None else 0
        return min(ready[turn:] + ready[:turn], key=lambda link: len(link.outputs))

    def _send_packed(
        self,
        link: WorkerLink,
        message: messages.Submit,
        images: ImageFeatures,
        packing: "asyncio.Future[Parcel]",
    ) -> None:
        self._release_pool_later()
        output = link.outputs.get(message.key)
        if error := packing.exception():
            if output:
                output.generation.fail(
                    HttpError(503, f"cannot send the images to a worker: {error}")
                )
            return
        parcel = packing.result()
        if output:
            wrapped = messages.ImageParcel(parcel, images.positions, images.digest)
            link.send(message._replace(images=wrapped), parcel.descriptor)
        else:  # the client has left, or the worker has died
            self._sender.acknowledge(parcel.name, link.serial)

    def _spawn(self, rank: int, arguments: dict[str, Any]) -> WorkerLink:
        device = self._devices[rank]
        start = messages.Start({**arguments, "device": str(device)}, self._devices.count(device))
        return WorkerLink(rank, start, self._sender, self._timeouts)

    async def _first_start(self, rank: int) -> messages.Ready:
        """A worker that hangs gets a second try. Any other failure would only happen again."""
        try:
            return await self._links[rank].wait_until_ready()
        except Error:
            if not self._links[rank].hang:
                raise
        await self._await_death(rank)
        return await self._replace(rank, self._arguments)

    async def _supervise(self, rank: int, arguments: dict[str, Any]) -> None:
        pause = 0.0
        while True:
            await self._await_death(rank)
            await asyncio.sleep(pause)
            try:
                await self._replace(rank, arguments)
                pause = 0
            except (Error, OSError) as error:
                _log.error("%s", error)
                self._links[rank].process.kill()
                pause = min(2 * pause + 1, _LONGEST_RESTART_PAUSE)

    async def _await_death(self, rank: int) -> None:
        await self._links[rank].ended.wait()
        _log.warning("worker %d %s; restarting it", rank, self._links[rank].cause_of_death)

    async def _replace(self, rank: int, arguments: dict[str, Any]) -> messages.Ready:
        self._links[rank] = self._spawn(rank, arguments)
        self._restarts[rank] += 1
        return await self._links[rank].wait_until_ready()

    def _release_pool_later(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        self._idle_timer = asyncio.get_running_loop().call_later(
            IDLE_POOL_SECONDS,
            lambda: self._sender.release_pool().add_done_callback(self._send_unmaps),
        )

    def _send_unmaps(self, releasing: "asyncio.Future[dict[int, UnmapPool]]") -> None:
        unmaps = releasing.result()
        for link in self._links:
            if link.serial in unmaps:
                link.send(unmaps[link.serial])
        if self._sender.describe()["slices"]:
            self._release_pool_later()

"""Keeps a worker running for each rank, and deals prompts out to them."""

import asyncio
import itertools
import logging
from typing import Any

import torch

from sgl_prebuilt.errors import Error
from sgl_prebuilt.inference.intake import Checked
from sgl_prebuilt.serving import messages
from sgl_prebuilt.serving.errors import Refusal
from sgl_prebuilt.serving.generation import Output
from sgl_prebuilt.serving.transport.parcels import Sender
from sgl_prebuilt.serving.worker_link import WorkerLink

_log = logging.getLogger("sgl_prebuilt")

_LONGEST_RESTART_PAUSE = 30.0
#: After this long without an image, the transport's pool is given back to the GPU.
IDLE_POOL_SECONDS = 30.0


class Workers:
    def __init__(
        self, devices: list[torch.device], engine_arguments: dict[str, Any], sender: Sender
    ) -> None:
        self._devices, self._arguments, self._sender = devices, engine_arguments, sender
        self._links: list[WorkerLink] = []
        self._restarts = [0] * len(devices)
        self._keepers: list[asyncio.Task[None]] = []
        self._keys, self._turns = itertools.count(), itertools.count()
        self._placed: dict[Output, tuple[WorkerLink, int]] = {}
        self._idle_timer: asyncio.TimerHandle | None = None

    def __len__(self) -> int:
        return len(self._devices)

    @property
    def any_ready(self) -> bool:
        return any(link.ready for link in self._links)

    async def start(self) -> int:
        """Returns the tokens that every worker's cache holds."""
        self._links = [self._spawn(rank, self._arguments) for rank in range(len(self))]
        answers = await asyncio.gather(*(link.wait_until_ready() for link in self._links))
        for rank, answer in enumerate(answers):
            place = f"{self._devices[rank]} with {answer.cache_tokens} tokens of cache"
            _log.info("worker %d runs on %s; %s", rank, place, answer.prefill)
            # A successor gets the same cache, for which requests have been checked.
            arguments = {**self._arguments, "max_total_tokens": answer.cache_tokens}
            self._keepers.append(asyncio.create_task(self._keep(rank, arguments)))
        return min(answer.cache_tokens for answer in answers)

    def stop_restarting(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()

    def fail_all(self, reason: str) -> None:
        for link in self._links:
            link.fail_all(reason)

    async def stop(self) -> None:
        self.stop_restarting()
        for link in self._links:
            link.process.kill()  # it holds nothing worth saving
        await asyncio.gather(*(link.ended.wait() for link in self._links))

    def submit(self, output: Output, checked: Checked, rank: int | None) -> None:
        link, key = self._choose(rank), next(self._keys)
        images, descriptor = None, None
        if checked.images:
            parcel = self._sender.pack(checked.images.rows, [link.serial])
            images = messages.ImageParcel(parcel, checked.images.positions, checked.images.digest)
            descriptor = parcel.descriptor
            self._release_pool_later()
        output.rank, link.outputs[key], self._placed[output] = link.rank, output, (link, key)
        submit = messages.Submit(key, checked.ids, checked.params, checked.max_new_tokens, images)
        link.send(submit, descriptor)

    def withdraw(self, output: Output) -> None:
        """Stops it, if it still runs."""
        if output in self._placed:
            link, key = self._placed.pop(output)
            if link.outputs.pop(key, None):
                link.send(messages.Abort(key))

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                "dp_rank": link.rank,
                "device": str(self._devices[link.rank]),
                "pid": link.process.pid,
                "ready": link.ready,
                "restarts": self._restarts[link.rank],
                "requests": len(link.outputs),
                "used_pages": link.used_pages,
            }
            for link in self._links
        ]

    def _choose(self, rank: int | None) -> WorkerLink:
        ready = [link for link in self._links if link.ready and rank in (None, link.rank)]
        if not ready:
            who = "every worker" if rank is None else f"worker {rank}"
            raise Refusal(503, f"{who} is being restarted; try again")
        turn = next(self._turns) % len(ready) if rank is None else 0
        return min(ready[turn:] + ready[:turn], key=lambda link: len(link.outputs))

    def _spawn(self, rank: int, arguments: dict[str, Any]) -> WorkerLink:
        device = self._devices[rank]
        start = messages.Start({**arguments, "device": str(device)}, self._devices.count(device))
        return WorkerLink(rank, start, self._sender)

    async def _keep(self, rank: int, arguments: dict[str, Any]) -> None:
        pause = 0.0
        while True:
            await self._links[rank].ended.wait()
            status = self._links[rank].process.returncode
            _log.warning("worker %d ended with status %s; restarting it", rank, status)
            await asyncio.sleep(pause)
            try:
                self._links[rank] = self._spawn(rank, arguments)
                self._restarts[rank] += 1
                await self._links[rank].wait_until_ready()
                pause = 0
            except (Error, OSError) as error:
                _log.error("%s", error)
                pause = min(2 * pause + 1, _LONGEST_RESTART_PAUSE)

    def _release_pool_later(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        loop = asyncio.get_running_loop()
        self._idle_timer = loop.call_later(IDLE_POOL_SECONDS, self._release_pool)

    def _release_pool(self) -> None:
        farewells = self._sender.release_pool()
        for link in self._links:
            if link.serial in farewells:
                link.send(farewells[link.serial])
        if self._sender.describe()["slices"]:
            self._release_pool_later()

"""The interface of all transports: a Sender packs a tensor as a Parcel; a Receiver unpacks it."""

import itertools
import logging
import os
import threading
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgl_prebuilt.errors import DriverError
from sgl_prebuilt.serving.transport.ledger import Ledger
from sgl_prebuilt.serving.transport.memory import Export, SharedMemory


class PoolSlice(NamedTuple):
    memory: type[SharedMemory]
    pool: int
    export: Export
    offset: int


class Parcel(NamedTuple):
    """A tensor's bytes, or their place in the pool. Each consumer acknowledges its `name`."""

    name: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    content: bytes | PoolSlice

    @property
    def descriptor(self) -> int | None:
        return self.content.export.descriptor if isinstance(self.content, PoolSlice) else None


class UnmapPool(NamedTuple):
    """Asks a consumer to unmap a pool, and to acknowledge `name`."""

    name: int
    pool: int


class _Pool:
    def __init__(self, name: int, memory: SharedMemory, size: int) -> None:
        self.name, self.memory, self.ledger = name, memory, Ledger(size)
        self.mapped_by: set[int] = set()


class Sender:
    """Thread-safe. With no `memory`, every parcel carries its tensor's bytes: the cpu transport."""

    def __init__(self, memory: type[SharedMemory] | None, pool_bytes: int) -> None:
        self._memory, self._pool_bytes = memory, pool_bytes
        self._pool: _Pool | None = None
        self._closing: list[_Pool] = []
        self._names = itertools.count()
        self._sent: Counter[str] = Counter()
        self._lock = threading.Lock()

    def pack(
        self, tensor: Tensor, consumers: Collection[int], requested: int | None = None
    ) -> Parcel:
        """`requested` is for the consumer clamp, which `serve` never uses; see Ledger.reserve."""
        tensor, name = tensor.contiguous(), next(self._names)
        content: bytes | PoolSlice | None = self._put_in_pool(name, tensor, consumers, requested)
        with self._lock:
            self._sent["by_cpu" if content is None else "by_pool"] += 1
        if content is None:
            content = tensor.reshape(-1).view(torch.uint8).cpu().numpy().tobytes()
        return Parcel(name, tensor.dtype, tuple(tensor.shape), content)

    def acknowledge(self, name: int, consumer: int) -> None:
        with self._lock:
            for pool in self._pools():
                pool.ledger.acknowledge(name, consumer)
            self._free_closed()

    def abandon(self, consumer: int) -> None:
        """Stops waiting for a consumer that has died."""
        with self._lock:
            for pool in self._pools():
                pool.ledger.abandon(consumer)
                pool.mapped_by.discard(consumer)
            self._free_closed()

    def release_pool(self) -> dict[int, UnmapPool]:
        """Closes the pool if it is empty. It is freed once these consumers have unmapped it."""
        with self._lock:
            if (pool := self._pool) is None or len(pool.ledger):
                return {}
            self._pool, unmap = None, UnmapPool(next(self._names), pool.name)
            if pool.mapped_by:
                pool.ledger.reserve(unmap.name, 0, pool.mapped_by)
            self._closing.append(pool)
            self._free_closed()
            return dict.fromkeys(pool.mapped_by, unmap)

    def describe(self) -> dict[str, Any]:
        """Takes no lock, so it never waits for a copy."""
        current = self._pool
        return {
            "pool_bytes": sum(pool.memory.export.size for pool in self._pools()),
            "slices": len(current.ledger) if current else 0,
            **{way: self._sent[way] for way in ("by_pool", "by_cpu")},
        }

    def _put_in_pool(
        self, name: int, tensor: Tensor, consumers: Collection[int], requested: int | None
    ) -> PoolSlice | None:
        if self._memory is None or not 0 < tensor.nbytes <= self._pool_bytes:
            return None
        with self._lock:
            try:
                pool = self._pool = self._pool or _Pool(
                    name, self._memory(tensor.device, self._pool_bytes), self._pool_bytes
                )
            except DriverError as error:
                logging.getLogger("sgl_prebuilt").warning(
                    "cannot allocate the feature pool, so using the cpu transport: %s", error
                )
                return None
            offset = pool.ledger.reserve(name, tensor.nbytes, consumers, requested)
            if offset is None:
                return None
            pool.mapped_by.update(consumers)
            try:
                pool.memory.write(offset, tensor)
            except BaseException:
                pool.ledger.recycle(name)
                raise
        return PoolSlice(self._memory, pool.name, pool.memory.export, offset)

    def _pools(self) -> list[_Pool]:
        return [*self._closing, *filter(None, [self._pool])]

    def _free_closed(self) -> None:
        for pool in [pool for pool in self._closing if not len(pool.ledger)]:
            self._closing.remove(pool)
            pool.memory.close()


class Receiver:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._mapped: dict[int, SharedMemory] = {}

    def unpack(self, parcel: Parcel, descriptor: int | None = None) -> Tensor:
        """Returns a copy, so the parcel may be acknowledged at once."""
        tensor = torch.empty(parcel.shape, dtype=parcel.dtype, device=self._device)
        place = parcel.content
        if isinstance(place, bytes):
            if place:
                source = torch.frombuffer(bytearray(place), dtype=torch.uint8)
                tensor.view(-1).view(torch.uint8).copy_(source)
            return tensor
        try:
            if place.pool not in self._mapped:
                export = place.export._replace(descriptor=descriptor)
                self._mapped[place.pool] = place.memory(self._device, export)
        finally:
            if descriptor is not None:
                os.close(descriptor)
        self._mapped[place.pool].read(place.offset, tensor)
        return tensor

    def unmap(self, message: UnmapPool) -> None:
        if message.pool in self._mapped:
            self._mapped.pop(message.pool).close()

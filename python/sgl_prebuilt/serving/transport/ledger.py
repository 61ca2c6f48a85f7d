"""Allocates slices of a pool, and frees each once its consumers have acknowledged it."""

import bisect
from collections.abc import Collection
from dataclasses import dataclass

ALIGNMENT = 256


@dataclass
class _Slice:
    start: int
    end: int
    pending: set[int]
    awaited: int


class Ledger:
    def __init__(self, size: int) -> None:
        self._gaps = [(0, size - size % ALIGNMENT)]
        self._slices: dict[int, _Slice] = {}

    def __len__(self) -> int:
        return len(self._slices)

    def reserve(
        self, name: int, size: int, consumers: Collection[int], requested: int | None = None
    ) -> int | None:
        """The slice's offset, or None if there is no room.

        `requested` is how many acknowledgements free it. A tensor-parallel model may request one
        for each rank, which can be more than the slice has consumers, so the count is clamped.
        `serve` has no tensor parallelism and never passes it, so only tests reach the clamp.
        """
        awaited = len(set(consumers)) if requested is None else min(requested, len(set(consumers)))
        if awaited < 1:
            raise ValueError("a slice needs at least one consumer")
        size = max(size + -size % ALIGNMENT, ALIGNMENT)
        for index, (start, end) in enumerate(self._gaps):
            if end - start >= size:
                self._gaps[index : index + 1] = [(start + size, end)] if start + size < end else []
                self._slices[name] = _Slice(start, start + size, set(consumers), awaited)
                return start
        return None

    def acknowledge(self, name: int, consumer: int) -> None:
        """Does nothing if it is a repeat, or comes from a process that is not a consumer."""
        held = self._slices.get(name)
        if held and consumer in held.pending:
            held.pending.remove(consumer)
            held.awaited -= 1
            if not held.awaited or not held.pending:
                self.recycle(name)

    def abandon(self, consumer: int) -> None:
        """Stops waiting for a consumer that has died."""
        for name, held in list(self._slices.items()):
            held.pending.discard(consumer)
            if not held.pending:
                self.recycle(name)

    def recycle(self, name: int) -> None:
        held = self._slices.pop(name)
        start, end = held.start, held.end
        first = last = bisect.bisect(self._gaps, (start, end))
        if first and self._gaps[first - 1][1] == start:
            first -= 1
            start = self._gaps[first][0]
        if last < len(self._gaps) and self._gaps[last][0] == end:
            end = self._gaps[last][1]
            last += 1
        self._gaps[first:last] = [(start, end)]

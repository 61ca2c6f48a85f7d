"""Chooses the tile of a product with packed weights on Hopper, by an estimate of its time."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from sgl_prebuilt.ops.common.rows import ceil_div

#: By a tile's tokens and rows, how many blocks an SM holds.
_RESIDENT = {(16, 128): 2, (32, 128): 2, (64, 128): 2, (64, 256): 1, (128, 128): 1, (128, 256): 1}
#: By its size, the share of the SMs that clusters can fill, since each lies in one group of SMs.
_USABLE = {1: 1.0, 2: 1.0, 3: 0.89, 4: 0.91, 8: 0.85}
#: Bytes in a nanosecond, for the whole GPU.
_L2_RATE = 7000


class PackedSizes(NamedTuple):
    #: Of the weight.
    rows: int
    #: The blocks of columns in a row.
    steps: int


class PackedTile(NamedTuple):
    tokens: int
    rows: int
    #: The blocks that divide its columns.
    split: int

    @property
    def name(self) -> str:
        return f"tokens{self.tokens}_rows{self.rows}_split{self.split}"


@functools.lru_cache(4096)
def choose_tile(
    sizes: PackedSizes, counts: tuple[tuple[int, int], ...], multiprocessors: int
) -> PackedTile:
    """`counts` has the choices for a tile's tokens, each with the blocks that it makes."""
    times = {
        tile: _nanoseconds(sizes, tile, count, multiprocessors)
        for tokens, count in counts
        for tile in tiles(sizes, tokens)
    }
    return min(times, key=times.__getitem__)


def tiles(sizes: PackedSizes, tokens: int) -> Iterator[PackedTile]:
    for own_tokens, rows in _RESIDENT:
        if own_tokens == tokens:
            yield from (PackedTile(tokens, rows, n) for n in _USABLE if n <= sizes.steps)


def _nanoseconds(sizes: PackedSizes, tile: PackedTile, count: int, multiprocessors: int) -> float:
    tokens, rows, split = tile
    blocks, resident = ceil_div(sizes.rows, rows) * count * split, _RESIDENT[tokens, rows]
    on_each = ceil_div(blocks, int(multiprocessors * _USABLE[split]) // split * split)
    # With few tokens, widening the weights takes longer than multiplying them.
    multiplying = rows / 128 * max(4.9 * tokens, 300 + tokens) * (1.2 if on_each < resident else 1)
    loading = (256 * tokens + 64 * rows) * blocks / on_each / _L2_RATE
    step = float((multiplying**6 + loading**6) ** (1 / 6))
    ends = 1500 + rows * tokens / 10 + 1200 * (split > 1)
    return on_each * ceil_div(sizes.steps, split) * step + ceil_div(on_each, resident) * ends

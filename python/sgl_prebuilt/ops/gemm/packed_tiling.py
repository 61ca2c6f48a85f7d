"""Chooses the tile of a product with packed weights on Hopper, by an estimate of its time.

The estimate is fitted to the tiles' times at about 200 shapes on an H100, and then adjusted
to their times within a layer.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from sgl_prebuilt.ops.common.packed_weights import BLOCK_COLUMNS
from sgl_prebuilt.ops.common.rows import ceil_div
from sgl_prebuilt.ops.gemm.hopper_linear import LINEAR_ROWS

#: By a tile's tokens and rows, how many of hopper_packed_gemm's blocks an SM holds.
_RESIDENT = {(16, 128): 2, (32, 128): 2, (64, 128): 2, (64, 256): 1, (128, 128): 1, (128, 256): 1}
#: By its size, the share of the SMs that clusters can fill, since each lies in one group of SMs.
_USABLE = {1: 1.0, 2: 1.0, 3: 0.89, 4: 0.91, 8: 0.85}
#: Bytes in a nanosecond, for the whole GPU.
_MEMORY_RATE, _L2_RATE = 3150, 9100


class PackedSizes(NamedTuple):
    #: Of the weight.
    rows: int
    #: The blocks of columns in a row.
    steps: int
    #: hopper_linear includes a norm. Otherwise that is a launch of its own.
    has_norm: bool = False


class PackedTile(NamedTuple):
    tokens: int
    #: hopper_linear's tiles have LINEAR_ROWS, and hopper_packed_gemm's have more.
    rows: int
    #: The blocks that divide its columns.
    split: int
    #: Its blocks that an SM holds at once.
    resident: int
    #: The variant's.
    name: str


@functools.lru_cache(4096)
def choose_tile(
    sizes: PackedSizes, choices: tuple[tuple[PackedTile, int], ...], multiprocessors: int
) -> PackedTile:
    """Each choice has the number of blocks of tokens that its tile makes."""
    times = {tile: _nanoseconds(sizes, tile, count, multiprocessors) for tile, count in choices}
    return min(times, key=times.__getitem__)


def tiles(sizes: PackedSizes, tokens: int) -> Iterator[PackedTile]:
    """Those of hopper_packed_gemm."""
    for (own_tokens, rows), resident in _RESIDENT.items():
        for split in _USABLE if own_tokens == tokens else ():
            if split <= sizes.steps:
                name = f"tokens{tokens}_rows{rows}_split{split}"
                yield PackedTile(tokens, rows, split, resident, name)


def _nanoseconds(sizes: PackedSizes, tile: PackedTile, count: int, multiprocessors: int) -> float:
    tokens, rows, split, resident, _ = tile
    # An SM's time for one block's step; the blocks' worth that it idles if it is not full; and the
    # time to start and end a block.
    if rows == LINEAR_ROWS:
        step_blocks, work, idle, ends = 2, 127 + 9.0 * tokens, 0.73, 1370 + 200 * math.log2(split)
        work += sizes.has_norm * 4 * tokens
        ends += 400 * (resident < 3)  # they leave no room for the next kernel to start
    else:
        step_blocks, work, idle = 1, rows / 128 * max(5.9 * tokens, 357 + 2.8 * tokens), 0.1
        ends = 1800 + 0.19 * rows * tokens + 1800 * (split > 1) + 1300 * sizes.has_norm
    steps, columns = ceil_div(sizes.steps, step_blocks * split), step_blocks * BLOCK_COLUMNS
    usable = int(multiprocessors * _USABLE[split]) // split * split
    of_weights, of_inputs = rows * columns / 2, 2 * tokens * columns

    def wave(blocks: int) -> float:
        on_each = ceil_div(blocks, usable)
        limits = (
            (on_each + idle * (on_each < resident)) * work,
            blocks * of_weights / count / _MEMORY_RATE,
            blocks * (of_weights + of_inputs) / _L2_RATE,
        )
        return steps * float(sum(limit**4 for limit in limits) ** 0.25) + ends

    places = usable * resident
    full, rest = divmod(ceil_div(sizes.rows, rows) * count * split, places)
    # Waves overlap a little, so a last one takes less than it would alone.
    alone = 0.55 if full else 1
    return (full + (1 - alone) * rest / places) * wave(places) + (rest and alone * wave(rest))

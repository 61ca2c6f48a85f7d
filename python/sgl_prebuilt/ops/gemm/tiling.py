"""Chooses the tiles of a dense product on Hopper, by an estimate of each choice's time."""

import functools
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from sgl_prebuilt.ops.common.rows import ceil_div
from sgl_prebuilt.ops.gemm.tiles import COLUMN_STEP, MOST_COLUMNS, ROWS, SPLITS


class Sizes(NamedTuple):
    tokens: int
    #: Of the weight.
    rows: int
    #: The panels in a row.
    steps: int
    is_fp8: bool
    gated: bool
    #: Whether the scales change from step to step.
    has_token_groups: bool
    has_weight_blocks: bool


class Sharing(IntEnum):
    """The operand that two blocks have in common, so that each loads only half of it."""

    NOTHING = 0
    ROWS = 1
    COLUMNS = 2


class Tiling(NamedTuple):
    #: Whether a tile's rows are the weight's, and its columns the tokens, or the other way round.
    weight_rows: bool
    columns: int
    sharing: Sharing = Sharing.NOTHING
    split: int = 1

    def counts(self, sizes: Sizes) -> tuple[int, int]:
        """The clusters' tiles, down and across."""
        rows, columns = sizes[1::-1] if self.weight_rows else sizes[:2]
        return (
            ceil_div(rows, ROWS << (self.sharing == Sharing.COLUMNS)),
            ceil_div(columns, self.columns << (self.sharing == Sharing.ROWS)),
        )


def tilings(sizes: Sizes, multiprocessors: int) -> Iterator[Tiling]:
    for weight_rows in (True, False):
        if sizes.has_token_groups if weight_rows else sizes.gated:
            continue
        total, last_count = sizes.tokens if weight_rows else sizes.rows, 0
        for columns in range(COLUMN_STEP, MOST_COLUMNS + 1, COLUMN_STEP):
            if sizes.has_weight_blocks and not weight_rows and columns.bit_count() > 1:
                continue  # each half of a tile must lie in one block of scales
            if ceil_div(total, columns) == last_count:
                continue  # narrower tiles are as few
            last_count = ceil_div(total, columns)
            down, across = Tiling(weight_rows, columns).counts(sizes)
            for split in SPLITS:
                if split == 1 or (
                    split * down * across <= multiprocessors and split <= sizes.steps
                ):
                    yield Tiling(weight_rows, columns, Sharing.NOTHING, split)
            if across > 1:
                yield Tiling(weight_rows, columns, Sharing.ROWS)
            if down > 1:
                yield Tiling(weight_rows, columns, Sharing.COLUMNS)


def nanoseconds(sizes: Sizes, tiling: Tiling, multiprocessors: int) -> float:
    (down, across), (_, columns, sharing, split) = tiling.counts(sizes), tiling
    cluster = 2 if sharing else split
    places = multiprocessors // cluster if cluster <= 2 else multiprocessors * 10 // 11 // cluster
    loaded = ROWS + columns - (0, ROWS, columns)[sharing] / 4
    step = max(2.5 * columns, 1.5 * loaded)
    tile = (
        ceil_div(sizes.steps, split) * step + 300 + 2 * columns + (split > 1) * (700 + 6 * columns)
    )
    return ceil_div(down * across, places) * tile


@functools.lru_cache(4096)
def choose_tiling(sizes: Sizes, multiprocessors: int) -> Tiling:
    return min(
        tilings(sizes, multiprocessors), key=lambda each: nanoseconds(sizes, each, multiprocessors)
    )

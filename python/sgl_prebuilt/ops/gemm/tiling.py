"""Chooses the tiles of a dense product on Hopper, by an estimate of each choice's time."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from sgl_prebuilt.ops.common.rows import ceil_div
from sgl_prebuilt.ops.gemm.tiles import (
    COLUMN_STEP,
    MOST_COLUMNS,
    ROWS,
    SPLITS,
    STRIP_COLUMNS,
    WIDE_COLUMNS,
    Form,
    Tiling,
)

#: (tall, wide, split)
_CLUSTERS = [(1, 1, split) for split in SPLITS]
_CLUSTERS += [(tall, wide, 1) for tall, wide in ((2, 1), (1, 2), (2, 2), (4, 1), (1, 4))]
_LEAST_COLUMNS = 32
#: Bytes in a nanosecond, for the whole GPU. Some weights are found in the L2 cache.
_L2_RATE, _WEIGHT_RATE = 7500, 3800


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

    def extents(self, form: Form) -> tuple[int, int]:
        """Of the operand in a tile's rows, and of the one in its columns."""
        return (self.tokens, self.rows) if form == Form.TOKENS else (self.rows, self.tokens)


@functools.lru_cache(4096)
def choose_tiling(sizes: Sizes, multiprocessors: int) -> Tiling:
    choices = tilings(sizes, multiprocessors)
    return min(choices, key=lambda tiling: _nanoseconds(sizes, tiling, multiprocessors))


def tilings(sizes: Sizes, multiprocessors: int) -> Iterator[Tiling]:
    """Those that the kernel can run, less some that cannot be the fastest."""
    forms = [Form.GATED_WEIGHTS] if sizes.gated else [Form.WEIGHTS, Form.TOKENS]
    for form in [Form.TOKENS] if sizes.has_token_groups else forms:  # only rows can have groups
        rows, total = sizes.extents(form)
        for columns in _widths(sizes, form):
            down, across = ceil_div(rows, ROWS), ceil_div(total, columns)
            for tall, wide, split in _CLUSTERS:
                if tall > down or wide > across or split > sizes.steps:
                    continue
                if columns % (8 * tall) or columns > tall * WIDE_COLUMNS:  # TMA's limits
                    continue
                tiling = Tiling(form, columns, tall, wide, split)
                tiles = tiling.down(rows) * tiling.across(total)
                if (split == 1 and tall * wide <= 2) or tiles <= tiling.places(multiprocessors):
                    yield tiling


def _widths(sizes: Sizes, form: Form) -> list[int]:
    """The fewest columns that give each number of tiles."""
    most, total = WIDE_COLUMNS if sizes.is_fp8 else MOST_COLUMNS, sizes.extents(form)[1]
    step = STRIP_COLUMNS if form == Form.TOKENS else COLUMN_STEP  # as the results are stored
    widths = list(range(most, _LEAST_COLUMNS - 1, -step))
    if sizes.has_weight_blocks and form == Form.TOKENS:  # each half must lie in one block
        widths = [width for width in widths if width.bit_count() == 1]
    return list({ceil_div(total, width): width for width in widths}.values())


def _nanoseconds(sizes: Sizes, tiling: Tiling, multiprocessors: int) -> float:
    """The figures are fitted to an H100's times for each tiling of about 200 drawn shapes."""
    form, columns, tall, wide, split = tiling
    rows, total = sizes.extents(form)
    tiles, steps = tiling.down(rows) * tiling.across(total), ceil_div(sizes.steps, split)
    places = tiling.places(multiprocessors)
    multiplying = _multiplying_nanoseconds(columns, sizes.is_fp8)
    loading = 128 * (min(rows, ROWS) / wide + columns / tall) * tiling.cluster / _L2_RATE
    streaming = 128 * sizes.rows * sizes.steps / (tiles * steps) / _WEIGHT_RATE
    finishing = 9.5 * columns + (split > 1) * (300 + 60 * split + 17 * columns)

    def wave(clusters: int) -> float:
        """A step takes a little longer than the slowest of the three."""
        step = (multiplying**6 + (clusters * loading) ** 6 + (clusters * streaming) ** 6) ** (1 / 6)
        return float(steps * step + finishing)

    full_waves = (tiles - 1) // places
    starting = 300 * (tall * wide - 1) + 600 * (columns == _LEAST_COLUMNS)
    return starting + full_waves * wave(places) + wave(tiles - full_waves * places)


def _multiplying_nanoseconds(columns: int, is_fp8: bool) -> float:
    if is_fp8 and columns in (144, 176):  # as slow as the next width
        columns += COLUMN_STEP
    return max(2.45 * columns + 80 * is_fp8 + 150 * (columns > WIDE_COLUMNS), 150)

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

_CLUSTERS = (2, 1), (1, 2), (2, 2), (4, 1), (1, 4)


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


def tilings(sizes: Sizes, multiprocessors: int) -> Iterator[Tiling]:
    forms = [Form.GATED_WEIGHTS] if sizes.gated else [Form.WEIGHTS, Form.TOKENS]
    for form in [Form.TOKENS] if sizes.has_token_groups else forms:
        (rows, total), last_across = sizes.extents(form), 0
        step = STRIP_COLUMNS if form == Form.TOKENS else COLUMN_STEP
        for columns in range(step, (WIDE_COLUMNS if sizes.is_fp8 else MOST_COLUMNS) + 1, step):
            if sizes.has_weight_blocks and form == Form.TOKENS and columns.bit_count() > 1:
                continue  # each half of a tile must lie in one block of scales
            down, across = ceil_div(rows, ROWS), ceil_div(total, columns)
            if across == last_across:
                continue  # narrower tiles are as few
            last_across = across
            for split in SPLITS if columns <= WIDE_COLUMNS else ():
                if split == 1 or (
                    down * across <= Tiling(form, columns, split=split).places(multiprocessors)
                    and split <= sizes.steps
                ):
                    yield Tiling(form, columns, split=split)
            for tall, wide in _CLUSTERS:
                tiling = Tiling(form, columns, tall, wide)
                blocks = tiling.down(rows) * tiling.across(total) * tall * wide
                fits = tall * wide == 2 or blocks <= tiling.places(multiprocessors) * tiling.cluster
                if (
                    fits
                    and tall <= down
                    and wide <= across
                    and columns % (8 * tall) == 0
                    and columns <= tall * WIDE_COLUMNS
                ):
                    yield tiling


def nanoseconds(sizes: Sizes, tiling: Tiling, multiprocessors: int) -> float:
    form, columns, tall, wide, split = tiling
    rows, total = sizes.extents(form)
    tiles, places = tiling.down(rows) * tiling.across(total), tiling.places(multiprocessors)
    waves = ceil_div(tiles, places)
    loaded = 128 * (ROWS / wide + columns / tall)
    step = max(2.4 * columns, 150, loaded * tiles * tiling.cluster / waves / 7500)
    tile = (
        ceil_div(sizes.steps, split) * step + 400 + 2 * columns + (split > 1) * (900 + 6 * columns)
    )
    return max(waves * tile, sizes.rows * sizes.steps * 128 / 3000 + waves * tile / 10)


@functools.lru_cache(4096)
def choose_tiling(sizes: Sizes, multiprocessors: int) -> Tiling:
    return min(
        tilings(sizes, multiprocessors), key=lambda each: nanoseconds(sizes, each, multiprocessors)
    )

"""The tiles of Hopper's dense and grouped products, as cuda/gemm/tile_stages.cuh defines them."""

from enum import IntEnum
from typing import Any, NamedTuple

from sgl_prebuilt.ops.common.hopper_panels import in_panels, panel_columns
from sgl_prebuilt.ops.common.rows import ceil_div, round_up
from sgl_prebuilt.runtime.tensor_map import TensorMapFields
from sgl_prebuilt.runtime.tensors import Layout

ROWS, COLUMN_STEP, STRIP_COLUMNS = 128, 16, 32
#: Only a dense product of 16-bit matrices can have more than the first.
WIDE_COLUMNS, MOST_COLUMNS = 256, 320
#: How many blocks can split a tile's depth.
SPLITS = 1, 2, 3, 4
#: By its size, the share of the SMs that clusters can fill, since each lies in one group of SMs.
_USABLE = {1: 1.0, 2: 1.0, 3: 0.89, 4: 0.91}
#: In KiB: the shared memory for stages and strips, and one strip for each consumer.
_SPACE, _STRIPS = 219, 8
#: With so many stages, one more is not worth making the results borrow one.
_ENOUGH_STAGES, _MOST_STAGES = 6, 12


class Form(IntEnum):
    """What a tile's rows are. Its columns are the other operand's rows."""

    TOKENS = 0
    WEIGHTS = 1
    GATED_WEIGHTS = 2


class Tiling(NamedTuple):
    form: Form
    columns: int
    #: A cluster's tiles, one below the other and side by side. They share the loads of an operand.
    tall: int = 1
    wide: int = 1
    #: Or else it has one tile, whose depth this many blocks split.
    split: int = 1

    @property
    def cluster(self) -> int:
        return self.tall * self.wide * self.split

    def down(self, rows: int) -> int:
        """This counts the tiles of whole clusters, and so does `across`."""
        return ceil_div(rows, ROWS * self.tall)

    def across(self, columns: int) -> int:
        return ceil_div(columns, self.columns * self.wide)

    def places(self, multiprocessors: int) -> int:
        """How many clusters run at once."""
        return int(multiprocessors * _USABLE[self.cluster]) // self.cluster

    def blocks(self, tiles: int, multiprocessors: int) -> int:
        return self.cluster * (
            tiles if self.split > 1 else min(tiles, self.places(multiprocessors))
        )

    def memory(self) -> tuple[int, int]:
        """The stages, and each consumer's own strips. It may borrow half a stage for the rest."""
        stage, strips = (
            (ROWS + self.columns) // 8,
            ceil_div(self.columns, STRIP_COLUMNS * self.split),
        )

        def stages_beside(own_strips: int) -> int:  # two also take reads past an edge tile
            return (_SPACE - _STRIPS * max(own_strips, 2)) // stage

        stages = min(stages_beside(strips), _MOST_STAGES)
        if stages < _ENOUGH_STAGES and self.split == 1:  # a split's parts fill the stages
            stages = min(stages_beside(strips - stage // _STRIPS), _ENOUGH_STAGES)
        return stages, (_SPACE - stages * stage) // _STRIPS

    def launch_arguments(
        self, rows: Layout, columns: Layout
    ) -> tuple[TensorMapFields, TensorMapFields, dict[str, Any]]:
        """Both operands' tensor maps, and most of the kernels' Tiling. `rows` may be a stack."""
        gated = self.form == Form.GATED_WEIGHTS
        (row_count, width), unit = rows.shape[-2:], 16 if gated else 8
        loaded_rows = min(round_up(row_count, unit * self.wide), ROWS)
        stages, strips = self.memory()
        return (
            _operand_map(rows, loaded_rows // self.wide, gated=gated),
            _operand_map(columns, self.columns // self.tall, gated=False),
            {
                "form": int(self.form),
                "tall": self.tall.bit_length() - 1,
                "wide": self.wide.bit_length() - 1,
                "tile_columns": self.columns,
                "stage_count": stages,
                "staged_strips": strips,
                "down": self.down(row_count),
                "steps": ceil_div(width, panel_columns(rows)),
                "loaded_rows": loaded_rows,
                "last_row_start": max(round_up(row_count - loaded_rows, unit), 0),
                "last_column_start": max(round_up(columns.shape[0] - self.columns, 8), 0),
            },
        )


def _operand_map(operand: Layout, box_rows: int, *, gated: bool) -> TensorMapFields:
    """If gated, a box alternates between eight rows of each half."""
    *stack, rows, width = operand.shape
    count, step = stack[0] if stack else 1, operand.strides[0] if stack else 0
    stride = operand.strides[-2]
    if gated:
        shape = count, rows // 16, 2, 8, width
        strides = step, 8 * stride, rows // 2 * stride, stride, 1
        return in_panels(operand._replace(shape=shape, strides=strides), 1, box_rows // 16, 2, 8)
    return in_panels(
        operand._replace(shape=(count, rows, width), strides=(step, stride, 1)), 1, box_rows
    )

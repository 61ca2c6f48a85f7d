"""The tiles of Hopper's dense and grouped products, as cuda/gemm/tile_stages.cuh defines them."""

from sgl_prebuilt.ops.common.hopper_panels import in_panels
from sgl_prebuilt.ops.common.rows import ceil_div
from sgl_prebuilt.runtime.tensor_map import TensorMapFields
from sgl_prebuilt.runtime.tensors import Layout

ROWS, MOST_COLUMNS, COLUMN_STEP, STRIP_COLUMNS = 128, 256, 16, 32
#: How many blocks can split a tile's depth.
SPLITS = 1, 2, 3, 4, 6, 8
#: In KiB: the shared memory for both, and a strip of results for each consumer.
_SPACE, _STRIPS = 220, 8
_LEAST_STAGES, _MOST_STAGES = 4, 16


def places_for(cluster: int, multiprocessors: int) -> int:
    """How many clusters run at once. Each lies within one group of SMs, so some SMs are left."""
    return (multiprocessors if cluster <= 2 else multiprocessors * 10 // 11) // cluster


def divide_memory(columns: int, *, has_rounds: bool) -> dict[str, int]:
    """A block that takes several tiles keeps room for a whole result, if the stages allow."""
    stage, strips = (ROWS + columns) // 8, ceil_div(columns, STRIP_COLUMNS)
    spare = _SPACE - _STRIPS * (strips if has_rounds else min(strips, 2))
    stages = min(max(spare // stage, _LEAST_STAGES), _MOST_STAGES)
    return {
        "tile_columns": columns,
        "stage_count": stages,
        "staged_strips": (_SPACE - stages * stage) // _STRIPS,
    }


def operand_map(operand: Layout, box_rows: int, *, gated: bool = False) -> TensorMapFields:
    """Of a matrix or a stack. If gated, a box alternates between eight rows of each half."""
    *stack, rows, width = operand.shape
    count, step = stack[0] if stack else 1, operand.strides[0] if stack else 0
    stride = operand.strides[-2]
    if gated:
        shape, box = (count, rows // 16, 2, 8, width), (1, box_rows // 16, 2, 8)
        strides = step, 8 * stride, rows // 2 * stride, stride, 1
    else:
        shape, box = (count, 1, 1, rows, width), (1, 1, 1, box_rows)
        strides = step, 0, 0, stride, 1
    return in_panels(operand._replace(shape=shape, strides=strides), *box)

"""The scales of an FP8 matrix: one in all, one for each row, or one for each 128 x 128 block."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgl_prebuilt.ops.common.rows import ceil_div, extent
from sgl_prebuilt.runtime.contract import FLOAT32, Spec
from sgl_prebuilt.runtime.tensors import Layout

FP8 = torch.float8_e4m3fn
BLOCK = 128
SCALES = Spec(FLOAT32, "*", strided=True)


class Scales(NamedTuple):
    """An element's scale is at `(row >> row_shift) * row_stride + column // 128 * group_stride`."""

    layout: Layout | None = None
    row_stride: int = 0
    group_stride: int = 0
    row_shift: int = 0
    #: From one matrix of a stack to the next.
    matrix_stride: int = 0

    def fit_32_bits(self) -> bool:
        return not self.layout or extent(self.layout) < 2**32

    def launch_arguments(self, prefix: str) -> dict[str, Any]:
        return {
            f"{prefix}_scales": self.layout,
            f"{prefix}_row_stride": self.row_stride,
            f"{prefix}_group_stride": self.group_stride,
            f"{prefix}_row_shift": self.row_shift,
        }


def find_scales(
    name: str, scales: Layout | None, matrix: Layout, block_rows: int = BLOCK
) -> Scales:
    """Tells the form of `scales` from its shape. `matrix` may be a stack of matrices."""
    if (scales is None) == (matrix.dtype is FP8):
        raise TypeError(f"{name} must be given if, and only if, its matrix is {FP8}")
    if scales is None:
        return Scales()
    *stack, rows, width = matrix.shape
    shape, strides = scales.shape[len(stack) :], scales.strides[len(stack) :]
    blocks = ceil_div(rows, block_rows), ceil_div(width, BLOCK)
    if list(scales.shape[: len(stack)]) == stack:
        matrix_stride = scales.strides[0] if stack else 0
        if shape in ((), (1,), (1, 1)):
            return Scales(scales, matrix_stride=matrix_stride)
        if shape in ((rows,), (rows, 1)):
            return Scales(scales, strides[0], matrix_stride=matrix_stride)
        if shape == blocks:
            shift = block_rows.bit_length() - 1
            return Scales(scales, strides[0], strides[1], shift, matrix_stride)
    raise ValueError(
        f"{name} must have shape {[*stack, 1]}, {[*stack, rows]}, {[*stack, rows, 1]} or "
        f"{[*stack, *blocks]}, got {list(scales.shape)}"
    )


def check_weight(name: str, weight: Layout, input: Layout) -> None:
    if weight.dtype not in (input.dtype, FP8):
        raise TypeError(
            f"{name} must be {input.dtype} like the input, or {FP8}, got {weight.dtype}"
        )


def dequantise(values: Tensor, scales: Tensor | None) -> Tensor:
    """In fp32. `scales` has one of the shapes that `find_scales` takes."""
    if scales is None:
        return values.float()
    while scales.dim() < values.dim():
        scales = scales[..., None]
    for axis in (-2, -1):
        if scales.shape[axis] not in (1, values.shape[axis]):
            scales = scales.repeat_interleave(BLOCK, axis).narrow(axis, 0, values.shape[axis])
    return values.float() * scales

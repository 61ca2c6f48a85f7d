"""Tensors as rows: how a kernel finds each one, and how a result is allocated."""

import math
import numbers
from typing import Any

import torch

from sgl_prebuilt.runtime.tensors import Layout

_MAX_BLOCKS_IN_Y = 65_535  # CUDA's limit
_MAX_COUNT = 2**30  # leaves room in the kernels' 32-bit arithmetic


def paired_rows(first: Layout, second: Layout) -> tuple[int, int, int, int, int, int]:
    """Collapses the leading dimensions, which both tensors share, into an outer and an inner one.

    Returns the rows, the inner size, and each tensor's outer and inner stride. Two levels cover a
    slice of heads from a fused projection.
    """
    sizes = first.shape[:-1]
    if len(sizes) == 1:
        return sizes[0], 1, first.strides[0], 0, second.strides[0], 0
    levels: list[tuple[int, int, int]] = []  # innermost first
    for axis in reversed(range(len(sizes))):
        size, a, b = sizes[axis], first.strides[axis], second.strides[axis]
        if size == 1:
            continue
        if levels and (a, b) == (levels[-1][0] * levels[-1][1], levels[-1][0] * levels[-1][2]):
            levels[-1] = (levels[-1][0] * size, *levels[-1][1:])
        else:
            levels.append((size, a, b))
    rows = math.prod(sizes)
    if len(levels) > 2 and rows:
        raise ValueError(
            "the leading dimensions must collapse to at most two different strides, got shape "
            f"{list(first.shape)} with strides {first.strides} and {second.strides}; "
            "call .contiguous()"
        )
    (inner, a_inner, b_inner), (_, a_outer, b_outer), *_ = [*levels, (1, 0, 0), (1, 0, 0)]
    return rows, inner, a_outer, a_inner, b_outer, b_inner


def fits_vectors(width: int, *layouts: Layout) -> bool:
    """Whether rows of `width` elements, of the first layout's dtype, allow 16-byte accesses."""
    for layout in layouts:  # quicker than all(), and this runs for each new shape
        if layout.alignment != 16:
            return False
    return width * layouts[0].dtype.itemsize % 16 == 0


def extent(layout: Layout) -> int:
    """No element is this far from the first."""
    return sum(size * stride for size, stride in zip(layout.shape, layout.strides, strict=True))


def has_rows(value: object) -> bool:
    """Whether a result can be shaped like this. If not, the op reports the bad argument."""
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and value.dim() > 0


def empty_like(tensor: Any, shrink: int = 1, dtype: torch.dtype | None = None) -> Any:
    """A contiguous result whose rows are `shrink` times shorter than the tensor's."""
    if not has_rows(tensor):
        return tensor
    *leading, width = tensor.shape
    if dtype is None:
        return tensor.new_empty((*leading, width // shrink))
    return tensor.new_empty((*leading, width // shrink), dtype=dtype)


def empty_beside(tensor: Any, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Any:
    return tensor.new_empty(shape, dtype=dtype) if has_rows(tensor) else tensor


def is_count(value: Any) -> bool:
    """Whether this is a valid size for a result. If not, the op reports the bad argument."""
    whole: bool = isinstance(value, (int, numbers.Integral, torch.SymInt))
    return bool(whole and 0 < value < 2**31)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


def blocks_in_y_and_z(count: int, per_block: int, what: str) -> tuple[int, int]:
    """A grid's y and z for a kernel that calls `block_in_y_and_z`; it may round up."""
    if count > _MAX_COUNT:
        raise ValueError(f"there may be at most {_MAX_COUNT} {what}, got {count}")
    blocks = ceil_div(count, per_block)
    layers = max(ceil_div(blocks, _MAX_BLOCKS_IN_Y), 1)
    return ceil_div(blocks, layers), layers

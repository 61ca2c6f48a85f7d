"""Tensors as rows: how a kernel finds each one, and how a result is allocated."""

import math
from typing import Any

import torch

from sgl_prebuilt.runtime.tensors import Layout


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
            f"rows may lie at no more than two different strides, got shape {list(first.shape)} "
            f"with strides {first.strides} and {second.strides}; call .contiguous()"
        )
    (inner, a_inner, b_inner), (_, a_outer, b_outer), *_ = [*levels, (1, 0, 0), (1, 0, 0)]
    return rows, inner, a_outer, a_inner, b_outer, b_inner


def empty_like(tensor: Any, shrink: int = 1) -> Any:
    """A contiguous result whose rows are `shrink` times shorter than the tensor's.

    Anything but a dense tensor with rows is handed back, for the op's own check to refuse by name.
    """
    if (
        not isinstance(tensor, torch.Tensor)
        or tensor.dim() == 0
        or tensor.layout is not torch.strided
    ):
        return tensor
    if shrink == 1:
        return torch.empty_like(tensor, memory_format=torch.contiguous_format)
    *leading, width = tensor.shape
    return tensor.new_empty((*leading, width // shrink))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)

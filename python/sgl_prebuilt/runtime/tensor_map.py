"""TMA tensor maps: how a kernel's `tensormap` parameter is given a tensor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

#: CUtensorMapDataType. TMA only moves the other types, so they go as integers of their size.
_FLOAT_TYPES = {torch.float16: 6, torch.float32: 7, torch.float64: 8, torch.bfloat16: 9}
_INTEGER_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
#: CUtensorMapSwizzle, by the bytes that the pattern spans.
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_MAX_RANK, _MAX_BOX, _ALIGNMENT = 5, 256, 16


class TensorMapFields(NamedTuple):
    """What the launcher encodes, at each launch. Dimensions are in torch's order."""

    #: A tensor, or in a plan its Layout.
    base: Any
    data_type: int
    element_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    fill_with_nan: bool

    # With these it also serves a Triton kernel, as a TensorDescriptor does.
    @property
    def block_shape(self) -> tuple[int, ...]:
        return self.box

    @property
    def padding(self) -> str:
        return "nan" if self.fill_with_nan else "zero"


def tensor_map(
    tensor: Any, box: Sequence[int], *, swizzle: int = 0, fill_with_nan: bool = False
) -> TensorMapFields:
    """The argument for a `tensormap` parameter: `tensor`, to be copied in tiles of shape `box`.

    `swizzle` is 0, 32, 64 or 128 bytes. Outside the tensor a load gives zero, or NaN.
    """
    shape, box, size = tuple(tensor.shape), tuple(box), tensor.dtype.itemsize
    given = tensor.stride() if isinstance(tensor, torch.Tensor) else tensor.strides
    # A dimension of size 1 may have any stride, and TMA must be given one that it accepts.
    strides = (*(s if n > 1 else _ALIGNMENT for n, s in zip(shape, given[:-1], strict=False)), 1)
    if not 0 < len(shape) == len(box) <= _MAX_RANK or 0 in shape:
        problem = f"1 to {_MAX_RANK} dimensions, none empty, and a box with as many"
    elif not all(0 < n <= _MAX_BOX for n in box) or box[-1] * size % _ALIGNMENT:
        problem = f"box sizes from 1 to {_MAX_BOX}, the last a multiple of {_ALIGNMENT} bytes"
    elif (given[-1] != 1 and shape[-1] > 1) or any(s * size % _ALIGNMENT for s in strides[:-1]):
        problem = f"a last stride of 1, and others that are multiples of {_ALIGNMENT} bytes"
    elif swizzle not in _SWIZZLES or 0 < swizzle < box[-1] * size:
        problem = "a swizzle of 0, or of 32, 64 or 128 bytes and no less than a row of the box"
    elif fill_with_nan and tensor.dtype not in _FLOAT_TYPES:
        problem = "a floating-point type of 16 bits or more to fill with NaN"
    else:
        data_type = _FLOAT_TYPES.get(tensor.dtype, _INTEGER_TYPES[size])
        return TensorMapFields(
            tensor, data_type, size, shape, strides, box, _SWIZZLES[swizzle], bool(fill_with_nan)
        )
    raise ValueError(
        f"a tensor map needs {problem}; got {tensor.dtype} of shape {list(shape)} and strides "
        f"{list(given)}, with box {list(box)} and swizzle {swizzle}"
    )

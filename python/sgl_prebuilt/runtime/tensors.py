"""What a launch plan may know of a tensor, and how the launcher learns to read one."""

import math
import os
from typing import NamedTuple

import torch

from sgl_prebuilt import _launcher

#: The manifest's name for each dtype that a kernel can take.
TYPE_NAMES = {
    torch.bool: "u1",
    **{getattr(torch, f"int{bits}"): f"i{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"u{bits}" for bits in (8, 16, 32, 64)},
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
#: By a type's name, or else by its first letter.
_DLPACK_CODES = {"i": 0, "u": 1, "f": 2, "bf16": 4, "u1": 6, "fp8e4nv": 10, "fp8e5": 12}

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_SCRATCH_ALIGNMENT = 256


class Layout(NamedTuple):
    """A tensor less its contents. Plans are cached by these, so they get to see nothing else."""

    #: Among the op's arguments; or, if negative, the complement of an offset in scratch memory.
    position: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    #: In elements. A dimension of size 1 has stride 0, or 1 if it is the last.
    strides: tuple[int, ...]
    #: The largest power of two, up to 16, that divides the address of every row.
    alignment: int


class Scratch:
    """Lays out a plan's own tensors in one block of device memory, which lives for one call."""

    def __init__(self) -> None:
        self._size = 0

    def tensor(self, dtype: torch.dtype, rows: int, width: int | None = None) -> Layout:
        row_bytes = dtype.itemsize * (width or 1)
        position = ~self._size
        self._size += rows * row_bytes + -(rows * row_bytes) % _SCRATCH_ALIGNMENT
        if width is None:
            return Layout(position, dtype, (rows,), (1,), 16)
        return Layout(position, dtype, (rows, width), (width, 1), math.gcd(row_bytes, 16))


def layout_of(tensor: torch.Tensor, position: int) -> Layout:
    """For checking a CPU or fake tensor. The launcher makes the layouts of CUDA tensors."""
    return Layout(position, tensor.dtype, tuple(tensor.shape), tensor.stride(), 1)


def _allocate(like: torch.Tensor, size: int) -> torch.Tensor:
    return like.new_empty(size, dtype=torch.uint8)


def _current_stream(device: int) -> int:
    return int(torch._C._cuda_getCurrentRawStream(device))


def _teach_launcher() -> bool:
    codes = {
        dtype: _DLPACK_CODES[name if name in _DLPACK_CODES else name[0]] * 256 + dtype.itemsize * 8
        for dtype, name in TYPE_NAMES.items()
    }
    dtypes = {code: dtype for dtype, code in codes.items()}
    _launcher.configure(Layout, codes, dtypes, _allocate, _current_stream)
    table = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if os.environ.get("SGL_PREBUILT_TENSOR_ACCESS") == "attributes":
        table = None
    usable = [_launcher.register_tensor_type(cls, table) for cls in PLAIN_TYPES]
    return all(usable)


#: False with an older torch, whose tensors are read through their attributes, more slowly.
USES_EXCHANGE_TABLE = _teach_launcher()

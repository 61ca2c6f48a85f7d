"""What a launch plan may know of a tensor, and how the launcher learns to read one."""

from typing import NamedTuple

import torch

from sgl_prebuilt import _launcher
from sgl_prebuilt._shared.settings import setting
from sgl_prebuilt.runtime.tensor_map import TensorMapFields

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


class Layout(NamedTuple):
    """A tensor less its contents. Plans are cached by these, so they get to see nothing else."""

    #: Among the op's arguments, or None for a tensor in the call's scratch memory.
    position: int | None
    dtype: torch.dtype
    shape: tuple[int, ...]
    #: In elements. A dimension of size 1 has stride 0, or 1 if it is the last.
    strides: tuple[int, ...]
    #: The largest power of two, up to 16, that divides the address of every row; or of every
    #: column, in a column-major matrix.
    alignment: int
    #: In bytes, from the start of that argument or of the scratch memory.
    offset: int = 0


def layout_of(tensor: torch.Tensor, position: int) -> Layout:
    """For checking a CPU or fake tensor. The launcher makes the layouts of CUDA tensors."""
    return Layout(position, tensor.dtype, tuple(tensor.shape), tensor.stride(), 1)


def _allocate(like: torch.Tensor | None, device: int, size: int) -> torch.Tensor:
    if like is None:
        return torch.empty(size, dtype=torch.uint8, device=device)
    return like.new_empty(size, dtype=torch.uint8)  # quicker, since it parses no device


def _current_stream(device: int) -> int:
    return int(torch._C._cuda_getCurrentRawStream(device))


def _teach_launcher() -> bool:
    codes = {
        dtype: _DLPACK_CODES[name if name in _DLPACK_CODES else name[0]] * 256 + dtype.itemsize * 8
        for dtype, name in TYPE_NAMES.items()
    }
    dtypes = {code: dtype for dtype, code in codes.items()}
    _launcher.configure(Layout, TensorMapFields, codes, dtypes, _allocate, _current_stream)
    table = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if setting("SGL_PREBUILT_TENSOR_ACCESS") == "attributes":
        table = None
    usable = [_launcher.register_tensor_type(cls, table) for cls in PLAIN_TYPES]
    return all(usable)


#: False with an older torch, whose tensors are read through their attributes, more slowly.
USES_EXCHANGE_TABLE = _teach_launcher()

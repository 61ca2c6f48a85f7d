"""Weights of four bits, in the layout that the kernels read. packed_weights.cuh describes it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sgl_prebuilt.ops.common.rows import ceil_div, round_up
from sgl_prebuilt.runtime.contract import Spec
from sgl_prebuilt.runtime.op import Operand

#: A row is padded to whole blocks of columns, and a group has whole words of them.
BLOCK_COLUMNS, WORD_COLUMNS = 128, 32
_MAX_SIZE = 2**20  # the kernels divide by the group size in 32 bits
_MXFP4_GROUP = 32
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
#: For each of the four nibbles of 16 bits, where the kernels read its sign and its lowest bit.
_MXFP4_BITS = (15, 6), (12, 3), (14, 0), (13, 9)
#: The kernels multiply a scale in bf16 by this.
_MXFP4_LIFT = 2.0**100


class PackedWeight(NamedTuple):
    """A matrix, or a stack of them, from `pack_int4` or `pack_mxfp4`. Give an op `*weight`.

    The layout may change in any release, so pack weights when you load them, and do not store this.
    """

    #: uint8 `[..., rows, padded width / 2]`.
    values: Operand
    #: `[..., groups, rows]`, of the inputs' type.
    scales: Operand
    zeros: Operand | None
    width: int
    group_size: int
    is_mxfp4: bool

    def dequantise(self) -> Tensor:
        """`[..., rows, width]`, rounded to the scales' type."""
        values = _as_nibbles(self.values) if self.is_mxfp4 else self.values
        nibbles = torch.stack([values & 15, values >> 4], -1).flatten(-2)
        blocks = nibbles.unflatten(-1, (-1, 4, 4, 2, 4))  # lane, word, half, pair
        codes = blocks.movedim((-3, -1, -4, -2), (-4, -3, -2, -1)).flatten(-5)[..., : self.width]

        def by_column(by_group: Tensor) -> Tensor:
            return by_group.mT.float().repeat_interleave(self.group_size, -1)[..., : self.width]

        if self.is_mxfp4:
            table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=codes.device)
            numbers = table[codes.int()]
        else:
            numbers = codes.float() - (8 if self.zeros is None else by_column(self.zeros))
        return (numbers * by_column(self.scales)).to(self.scales.dtype)


def pack_int4(
    codes: Tensor, scales: Tensor, zeros: Tensor | None = None, *, group_size: int
) -> PackedWeight:
    """For the matrix `(codes - zeros) * scales`, where each `group_size` columns share a scale.

    `codes` is `[..., rows, width]`, with integers from 0 to 15. `scales` and `zeros` are `[...,
    rows, groups]`; the last group may be shorter. The scales have the type of the inputs to come.
    Zero points are integers from 0 to 16, and are all 8 if there are none. `group_size` must be a
    multiple of 32.
    """
    _check_group_size("group_size", group_size)
    _check_integers("codes", codes, 15)
    wanted = [*codes.shape[:-1], ceil_div(codes.shape[-1], group_size)]
    for name, given in (("scales", scales), ("zeros", zeros)):
        if given is not None and list(given.shape) != wanted:
            raise ValueError(f"{name} must have shape {wanted}, got {list(given.shape)}")
    if not scales.is_floating_point():
        raise TypeError(f"scales must hold floats, got {scales.dtype}")
    if zeros is not None:
        _check_integers("zeros", zeros, 16)
        zeros = zeros.to(scales.dtype).mT.contiguous()
    return PackedWeight(
        _packed(codes), scales.mT.contiguous(), zeros, codes.shape[-1], group_size, False
    )


def pack_mxfp4(blocks: Tensor, exponents: Tensor, dtype: torch.dtype) -> PackedWeight:
    """For an MXFP4 matrix, and inputs of the type `dtype`.

    `blocks` is uint8 `[..., rows, width / 32, 16]`, with the even column in a byte's lower half.
    `exponents` is uint8 `[..., rows, width / 32]`, and each scales 32 columns by `2 ** (it - 127)`.
    It may be at most 154 for bf16, and 140 for fp16.

    gpt-oss saves gate and up rows alternately. The ops need all the gate rows first.
    """
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a torch.dtype for floats, got {dtype!r}")
    _check_integers("blocks", blocks, 255)
    _check_integers("exponents", exponents, 254)  # 255 stands for NaN
    if list(blocks.shape) != (wanted := [*exponents.shape, _MXFP4_GROUP // 2]):
        raise ValueError(f"blocks must have shape {wanted}, got {list(blocks.shape)}")
    # From its bits, since torch would compile a kernel for exp2. The least one is subnormal.
    scales = (exponents.int() << 23).clamp(min=1 << 22).view(torch.float32).to(dtype)
    if not (scales * (_MXFP4_LIFT if dtype is torch.bfloat16 else _E2M1[-1])).isfinite().all():
        raise ValueError(f"exponents of up to {int(exponents.max())} are too large for {dtype}")
    codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-3)
    values = _as_mxfp4(_packed(codes))
    return PackedWeight(values, scales.mT.contiguous(), None, codes.shape[-1], _MXFP4_GROUP, True)


def _packed(codes: Tensor) -> Tensor:
    padded = functional.pad(codes.to(torch.uint8), (0, -codes.shape[-1] % BLOCK_COLUMNS))
    blocks = padded.unflatten(-1, (-1, 4, 4, 4, 2))  # word, pair, lane, half
    nibbles: Tensor = blocks.movedim((-2, -4, -1, -3), (-4, -3, -2, -1)).flatten(-5)
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def _as_mxfp4(nibbles: Tensor) -> Tensor:
    halves = nibbles.view(torch.int16)
    moved = torch.zeros_like(halves)
    for pair, (sign, lowest) in enumerate(_MXFP4_BITS):
        moved |= (halves >> 4 * pair + 3 & 1) << sign | (halves >> 4 * pair & 7) << lowest
    return moved.view(torch.uint8)


def _as_nibbles(mxfp4: Tensor) -> Tensor:
    halves = mxfp4.view(torch.int16)
    moved = torch.zeros_like(halves)
    for pair, (sign, lowest) in enumerate(_MXFP4_BITS):
        moved |= ((halves >> sign & 1) << 3 | halves >> lowest & 7) << 4 * pair
    return moved.view(torch.uint8)


def _check_integers(name: str, values: Tensor, most: int) -> None:
    if values.is_floating_point() or values.dim() < 2:
        raise TypeError(
            f"{name} must be a matrix of integers, got {values.dtype} {list(values.shape)}"
        )
    if values.numel() and not 0 <= int(values.min()) <= int(values.max()) <= most:
        raise ValueError(
            f"{name} must be from 0 to {most}, got {int(values.min())} to {int(values.max())}"
        )


def _check_group_size(name: str, size: int) -> None:
    if not 0 < size <= _MAX_SIZE or size % WORD_COLUMNS:
        raise ValueError(
            f"{name} must be a multiple of {WORD_COLUMNS}, at most {_MAX_SIZE}, got {size}"
        )


def packed_specs(name: str, like: str, rows: str, stack: str = "") -> dict[str, Spec]:
    """The contract of a weight's tensors. The scales have the type of the argument `like`."""
    by_group = Spec(like, f"{stack} {name}_groups {rows}")
    values = Spec((torch.uint8,), f"{stack} {rows} {name}_bytes")
    return {name: values, f"{name}_scales": by_group, f"{name}_zeros": by_group}


def check_packed(name: str, weight: PackedWeight, width: int) -> None:
    """`weight` has layouts, and must have been packed from `width` columns."""
    values, scales, zeros, own_width, group_size, is_mxfp4 = weight
    if own_width != width:
        raise ValueError(f"{name} has {own_width} columns, but its input has {width}")
    _check_group_size(f"the group size of {name}", group_size)
    if not 0 < width <= _MAX_SIZE or values.shape[-2] > _MAX_SIZE:
        raise ValueError(
            f"{name} must have from 1 to {_MAX_SIZE} columns and at most that many rows, "
            f"got {[values.shape[-2], width]}"
        )
    wanted = round_up(width, BLOCK_COLUMNS) // 2, ceil_div(width, group_size)
    if (given := (values.shape[-1], scales.shape[-2])) != wanted:
        raise ValueError(
            f"for {width} columns, a row of {name} must have {wanted[0]} bytes and {wanted[1]} "
            f"scales, got {given[0]} and {given[1]}"
        )
    if is_mxfp4 and group_size != _MXFP4_GROUP:
        raise ValueError(f"the group size of {name} must be {_MXFP4_GROUP}, got {group_size}")
    if zeros and (is_mxfp4 or _steps(zeros) != _steps(scales)):
        raise ValueError(f"the zero points of {name} must be for int4, and laid out as its scales")


def _steps(layout: Operand) -> list[int]:
    """A dimension of size 1 may have any stride."""
    return [step for size, step in zip(layout.shape, layout.strides, strict=True) if size > 1]


def group_arguments(weight: PackedWeight | None) -> dict[str, Any]:
    """What a kernel makes its Groups of. None is for a kernel whose weights are not packed."""
    if weight and weight.values.alignment != 16:
        raise ValueError("the rows of packed weights must be aligned to 16 bytes")
    words = weight.group_size // WORD_COLUMNS if weight else 1
    return {
        "group_scales": weight and weight.scales,
        "group_zeros": weight and weight.zeros,
        "group_stride": weight.scales.strides[-2] if weight else 0,
        # 2 * word * group_inverse >> 32 is word // words.
        "group_inverse": ceil_div(2**31, words),
        "is_by_word": words % (BLOCK_COLUMNS // WORD_COLUMNS) != 0,
        "is_mxfp4": bool(weight and weight.is_mxfp4),
    }

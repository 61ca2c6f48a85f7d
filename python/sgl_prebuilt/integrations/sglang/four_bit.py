"""Repacks 4-bit weights as SGLang loaded them, in place of its own repacking, and frees those."""

from typing import Any

import torch
from torch import Tensor

from sgl_prebuilt.errors import UnsupportedError
from sgl_prebuilt.inference.checkpoint.four_bit_sources import Packing
from sgl_prebuilt.inference.checkpoint.int4_layouts import Awq, CompressedTensors, Gptq, Layout
from sgl_prebuilt.inference.checkpoint.matrix import Matrix, gates_first
from sgl_prebuilt.inference.checkpoint.mxfp4_sources import GROUP_SIZE
from sgl_prebuilt.ops.common.packed_weights import (
    BLOCK_COLUMNS,
    WORD_COLUMNS,
    pack_int4,
    pack_mxfp4,
)
from sgl_prebuilt.ops.common.rows import round_up

_GPTQ = Gptq(lowers_zeros=False)
#: By SGLang's class: the layout that names its parameters, and the one that their numbers have.
INT4_SCHEMES: dict[str, tuple[Layout, Layout]] = {
    **dict.fromkeys(("AWQLinearScheme", "AWQMarlinLinearScheme", "AWQMoEScheme"), (Awq(), Awq())),
    **dict.fromkeys(("GPTQMarlinLinearScheme", "GPTQMarlinMoEScheme"), (_GPTQ, _GPTQ)),
    "CompressedTensorsWNA16": (CompressedTensors(), CompressedTensors()),
    "CompressedTensorsWNA16MoE": (CompressedTensors(), _GPTQ),
}


class Int4:
    format: str | None = "int4"

    def __init__(
        self, module: Any, prefix: str, shape: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        self.module, self._shape, self._dtype = module, shape, dtype
        scheme, (*stack, rows, width) = module.scheme, shape
        naming, self._layout = INT4_SCHEMES[type(scheme).__name__]
        self._codes: Tensor = getattr(module, prefix + naming.codes)
        self._scales: Tensor = getattr(module, prefix + naming.scales)
        # SGLang gives Marlin only symmetric GPTQ weights, and never reads their zero points.
        self._zeros = None if naming is _GPTQ else getattr(module, prefix + naming.zeros, None)
        self._prefix = prefix
        if naming is _GPTQ:
            is_ordered = scheme.quant_config.desc_act
        else:
            is_ordered = (
                getattr(scheme, "has_g_idx", False) or getattr(scheme, "actorder", "") == "group"
            )
        if is_ordered and stack:
            raise UnsupportedError("has an activation order, which experts cannot have")
        if stack and self._zeros is not None and isinstance(naming, CompressedTensors):
            raise UnsupportedError("has zero points, which SGLang does not transpose as the rest")
        self._column_groups = getattr(module, naming.column_groups) if is_ordered else None
        groups = self._scales.numel() // torch.Size([*stack, rows]).numel()
        self._group_size = width // groups if groups > 1 else round_up(width, BLOCK_COLUMNS)
        wanted = self._layout.shapes(rows, width, groups)
        given = {
            self._layout.codes: self._codes,
            self._layout.scales: self._scales,
            self._layout.zeros: self._zeros,
        }
        if (
            width % groups
            or self._group_size % WORD_COLUMNS
            or any(
                tensor is not None and list(tensor.shape) != [*stack, *wanted[kind]]
                for kind, tensor in given.items()
            )
        ):
            raise UnsupportedError(
                f"does not have 4 bits, in groups of {WORD_COLUMNS} or a multiple"
            )
        if self._column_groups is not None:  # SGLang's random weights leave it uninitialised
            self._column_groups.data.copy_(torch.arange(width) // self._group_size)

    def take(self) -> Matrix:
        packing = Packing(self._group_size, self._zeros is not None, order=self._order())
        matrix = packing.allocate(self._shape, self._dtype, self._codes.device)
        if len(self._shape) == 2:
            self._fill(matrix, ...)
        else:
            for expert in range(self._shape[0]):  # packing takes several times the room
                self._fill(matrix.expert(expert), expert)
        _free(self.module, self._prefix)
        return matrix

    def _order(self) -> Tensor | None:
        if self._column_groups is None:
            return None
        groups, order = self._column_groups.data.long().sort(stable=True)
        if not torch.equal(
            groups.cpu(), torch.arange(len(groups), device="cpu") // self._group_size
        ):
            raise UnsupportedError(f"does not have {self._group_size} columns in each group")
        return order if (order.diff() < 0).any() else None

    def _fill(self, matrix: Matrix, index: Any) -> None:
        layout = self._layout
        codes = layout.unpack_codes(self._codes.data[index])
        if matrix.order is not None:
            codes = codes.index_select(1, matrix.order)
        scales = layout.unpack_scales(self._scales.data[index]).to(self._dtype)
        zeros = None if self._zeros is None else layout.unpack_zeros(self._zeros.data[index])
        matrix.fill_packed(
            pack_int4(codes.contiguous(), scales, zeros, group_size=self._group_size)
        )


class Mxfp4:
    """gpt-oss's experts. SGLang may have padded both their dimensions."""

    format: str | None = "MXFP4"

    def __init__(
        self, module: Any, prefix: str, shape: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        self.module, self._prefix, self._shape, self._dtype = module, prefix, shape, dtype
        experts, rows, width = shape
        codes, exponents = self._saved()
        if (
            width % GROUP_SIZE
            or (codes.dtype, exponents.dtype) != (torch.uint8,) * 2
            or codes.shape != (experts, rows, width // 2)
            or exponents.shape != (experts, rows, width // GROUP_SIZE)
        ):
            raise UnsupportedError("has a form of MXFP4 that is not supported")

    def take(self) -> Matrix:
        codes, exponents = self._saved()
        matrix = Packing(GROUP_SIZE, is_mxfp4=True).allocate(self._shape, self._dtype, codes.device)
        for expert, saved in enumerate(
            zip(codes.unflatten(2, (-1, GROUP_SIZE // 2)), exponents, strict=True)
        ):
            blocks, scales = (
                gates_first(part, 0) if self._prefix == "w13_" else part for part in saved
            )
            matrix.expert(expert).fill_packed(pack_mxfp4(blocks, scales, self._dtype))
        _free(self.module, self._prefix)
        return matrix

    def _saved(self) -> tuple[Tensor, Tensor]:
        _, rows, width = self._shape
        codes = getattr(self.module, f"{self._prefix}weight").data
        exponents = getattr(self.module, f"{self._prefix}weight_scale").data
        return codes[:, :rows, : width // 2], exponents[:, :rows, : width // GROUP_SIZE]


def _free(module: torch.nn.Module, prefix: str) -> None:
    for name, parameter in module.named_parameters(recurse=False):
        if name.startswith(prefix) and not name.endswith("bias"):
            parameter.data = parameter.data.new_empty(0)
    module.register_state_dict_pre_hook(_refuse_saving)


def _refuse_saving(*_: Any) -> None:
    raise UnsupportedError(
        "sgl-prebuilt's plugin has repacked the 4-bit weights, so they cannot be saved"
    )

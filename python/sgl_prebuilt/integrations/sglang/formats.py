"""The forms in which SGLang keeps a matrix, by the class that it has for each."""

from typing import Any, Protocol

import torch
from torch import Tensor

from sgl_prebuilt.errors import UnsupportedError
from sgl_prebuilt.inference.checkpoint.matrix import Matrix, scales_shape
from sgl_prebuilt.integrations.sglang.four_bit import INT4_SCHEMES, Int4, Mxfp4
from sgl_prebuilt.ops.common.fp8_scales import BLOCK, FP8

BLOCK_FP8 = "FP8 in blocks"
_UNQUANTISED = "UnquantizedLinearMethod", "UnquantizedFusedMoEMethod"
_FP8 = "Fp8LinearMethod", "Fp8MoEMethod", "CompressedTensorsW8A8Fp8", "CompressedTensorsW8A8Fp8MoE"
_NOTED_COLUMNS = 8


class Stored(Protocol):
    module: Any
    #: None if it is not quantised.
    format: str | None

    def take(self) -> Matrix:
        """Once it is loaded."""


def stored_in(module: Any, prefix: str, shape: tuple[int, ...], dtype: torch.dtype) -> Stored:
    """A stack of experts has two matrices, whose parameters differ in their `prefix`."""
    scheme = getattr(module, "scheme", None) or module.quant_method
    kind = type(scheme).__name__
    if getattr(module.quant_method, "load_up_proj_weight_first", False):
        raise UnsupportedError("is laid out for another of SGLang's MoE backends")
    if kind in _UNQUANTISED:
        return Viewed(module, prefix, shape, dtype, None)
    if kind in _FP8:
        return Viewed(module, prefix, shape, FP8, _fp8_format(scheme))
    if kind in INT4_SCHEMES:
        return Int4(module, prefix, shape, dtype)
    if kind == "Mxfp4MoEMethod":
        return Mxfp4(module, prefix, shape, dtype)
    raise UnsupportedError(f"is quantised by {kind}, which is not supported")


def _fp8_format(scheme: Any) -> str:
    block = getattr(scheme, "weight_block_size", None)
    if getattr(scheme, "use_marlin", False) or (block and list(block) != [BLOCK, BLOCK]):
        raise UnsupportedError("has a form of FP8 that is not supported")
    return BLOCK_FP8 if block else "FP8"


class Viewed:
    """A matrix that our kernels read where SGLang keeps it."""

    def __init__(
        self,
        module: Any,
        prefix: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        format: str | None,
    ) -> None:
        self.module, self.format = module, format
        self._name, self._shape, self._dtype = f"{prefix}weight", shape, dtype
        self._signs: Tensor | None = None
        if (found := self._parameter().shape) != shape:
            raise UnsupportedError(f"has the shape {list(found)}, and not {list(shape)}")

    def note_order(self) -> None:
        """Some of SGLang's kernels want the rows in another order, which no shape would show."""
        self._signs = _first_signs(self._parameter())

    def take(self) -> Matrix:
        values = self._parameter()
        if self.format == "FP8" and values.dim() == 2:
            values = values.T
        signs, self._signs = self._signs, None
        is_usable = (values.shape, values.dtype) == (self._shape, self._dtype)
        if not (is_usable and values.is_contiguous() and _agree(signs, values)):
            raise UnsupportedError("has been rearranged for one of SGLang's kernels")
        return (
            Matrix(values, self._scales(), quantises_inputs=True) if self.format else Matrix(values)
        )

    def _parameter(self) -> Tensor:
        parameter: Tensor = getattr(self.module, self._name).data
        return parameter

    def _scales(self) -> Tensor:
        scales: Tensor | None = getattr(self.module, f"{self._name}_scale_inv", None)
        scales = (getattr(self.module, f"{self._name}_scale") if scales is None else scales).data
        *stack, rows, width = self._shape
        shapes = (
            [scales_shape("block", rows, width)]
            if self.format == BLOCK_FP8
            else [(rows, 1), (1, 1)]
        )
        for shape in shapes:
            if (
                scales.dtype is torch.float32
                and scales.numel() == torch.Size([*stack, *shape]).numel()
            ):
                return scales.view(*stack, *shape)
        raise UnsupportedError(f"has scales of {scales.dtype} {list(scales.shape)}")


def _first_signs(matrix: Tensor) -> Tensor:
    """They outlast quantising."""
    return matrix[..., :_NOTED_COLUMNS].float().signbit().cpu()


def _agree(signs: Tensor | None, matrix: Tensor) -> bool:
    return signs is None or bool((signs == _first_signs(matrix)).float().mean() > 0.95)

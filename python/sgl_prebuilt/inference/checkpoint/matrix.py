"""A weight matrix, or a stack of them, that owns its format and its scales."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from sgl_prebuilt.ops import sgl_per_token_quant_fp8
from sgl_prebuilt.ops.common.fp8_scales import BLOCK, dequantise
from sgl_prebuilt.ops.common.packed_weights import PackedWeight
from sgl_prebuilt.ops.common.rows import ceil_div

#: What each scale of an FP8 matrix is for. A whole matrix's scale is repeated for its rows.
Form = Literal["row", "block"]


def scales_shape(form: Form, rows: int, width: int) -> tuple[int, int]:
    return (rows, 1) if form == "row" else (ceil_div(rows, BLOCK), ceil_div(width, BLOCK))


def gates_first(rows: Tensor, dim: int) -> Tensor:
    """For gate and up rows that alternate along `dim`, which is not negative."""
    return torch.unflatten(rows, dim, (-1, 2)).transpose(dim, dim + 1).flatten(dim, dim + 1)


@dataclass(frozen=True)
class Matrix:
    #: For a matrix of four bits, these are the bytes of `packed`.
    values: Tensor
    #: Only an FP8 matrix has them.
    scales: Tensor | None = None
    #: Whether a product with many tokens may round them to FP8 too.
    quantises_inputs: bool = False
    #: Only a matrix of four bits has this.
    packed: PackedWeight | None = None
    #: For each column of `packed`, the input that it multiplies, if the columns were sorted.
    order: Tensor | None = None
    #: Whether the checkpoint's gate and up rows alternate, in this stack of experts.
    is_saved_interleaved: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        *others, width = self.values.shape
        return (*others, self.packed.width if self.packed else width)

    def expert(self, index: int) -> "Matrix":
        if self.packed:
            return self._packed_part(index, index)
        scales = None if self.scales is None else self.scales[index]
        return replace(self, values=self.values[index], scales=scales)

    def split(self, rows: list[int]) -> list["Matrix"]:
        """A block that two parts share is among the scales of both."""
        spans = list(pairwise([0, *accumulate(rows)]))
        if self.packed:
            return [self._packed_part(slice(*span), (..., slice(*span))) for span in spans]
        parts = self.values.split(rows)
        if self.scales is None:
            return [Matrix(part) for part in parts]
        height = BLOCK if len(self.scales) < len(self.values) else 1
        scales = [self.scales[start // height : ceil_div(end, height)] for start, end in spans]
        return [Matrix(*pair) for pair in zip(parts, scales, strict=True)]

    def fill(self, values: Tensor, scales: Tensor | None = None) -> None:
        """Converts, whichever of the two is FP8. `scales` has as many dimensions as `values`."""
        if self.is_saved_interleaved:
            values = gates_first(values, 1)
        if self.scales is None:
            self.values.copy_(values if scales is None else dequantise(values, scales))
        elif scales is None:
            source = values.to(self.values.device).flatten(0, -2).contiguous()
            source = source.float() if source.dtype is torch.float64 else source
            sgl_per_token_quant_fp8(source, self.values.flatten(0, -2), self.scales.flatten())
        else:
            self.values.copy_(values)
            self.scales.copy_(scales)

    def fill_packed(self, source: PackedWeight) -> None:
        """A source without zero points has them all at 8."""
        assert self.packed
        self.packed.values.copy_(source.values)
        self.packed.scales.copy_(source.scales)
        if self.packed.zeros is not None:
            self.packed.zeros[...] = 8 if source.zeros is None else source.zeros

    def randomise(self, mean: float, deviation: float, generator: torch.Generator) -> None:
        if self.packed:
            self.values.random_(256, generator=generator)
            if not self.packed.is_mxfp4:
                # Codes of 0 become 8. With a mean other than zero, deep models overflow fp16.
                for shift in (0, 4):
                    is_zero = (self.values & (15 << shift)) == 0
                    self.values.bitwise_or_(is_zero.byte() * (8 << shift))
            # Random codes have a deviation of about 3 in MXFP4, and of 4 as integers.
            self.packed.scales.fill_(2.0 ** round(math.log2(deviation / 4)))
            if self.packed.zeros is not None:
                self.packed.zeros.random_(7, 10, generator=generator)
        elif self.scales is None:
            self.values.normal_(mean, deviation, generator=generator)
        else:
            values = torch.empty_like(self.values, dtype=torch.bfloat16)
            self.values.copy_(values.normal_(0, 64, generator=generator).clamp_(-448, 448))
            self.scales.fill_(deviation / 64)

    def _packed_part(self, of_values: Any, of_groups: Any) -> "Matrix":
        """Takes two indices, since the scales and zero points have their rows last."""
        assert self.packed
        values, scales, zeros, *form = self.packed
        zeros = None if zeros is None else zeros[of_groups]
        part = PackedWeight._make([values[of_values], scales[of_groups], zeros, *form])
        return replace(self, values=part.values, packed=part)

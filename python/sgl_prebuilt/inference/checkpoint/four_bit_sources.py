"""Which of a model's matrices have four bits, and in what form."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sgl_prebuilt.errors import UnsupportedError
from sgl_prebuilt.inference.checkpoint.fp8_sources import Parts
from sgl_prebuilt.inference.checkpoint.matrix import Matrix
from sgl_prebuilt.ops.common.packed_weights import BLOCK_COLUMNS, PackedWeight
from sgl_prebuilt.ops.common.rows import ceil_div, round_up

#: Stands for all the saved tensors of one weight. It checks them, and fills a matrix from them.
Filler = Callable[[Matrix], None]


@dataclass(frozen=True)
class Packing:
    """The form of a matrix of four bits. `order` is as in Matrix."""

    group_size: int
    has_zeros: bool = False
    is_mxfp4: bool = False
    order: Tensor | None = None

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Matrix:
        *stack, rows, width = shape
        if stack and device.type == "cuda" and dtype.itemsize != 2:
            raise UnsupportedError(
                f"experts of four bits cannot run in {dtype} on a GPU; use bfloat16 or float16"
            )
        row_bytes = round_up(width, BLOCK_COLUMNS) // 2
        values = torch.empty((*stack, rows, row_bytes), dtype=torch.uint8, device=device)
        scales = values.new_empty((*stack, ceil_div(width, self.group_size), rows), dtype=dtype)
        zeros = torch.empty_like(scales) if self.has_zeros else None
        packed = PackedWeight(values, scales, zeros, width, self.group_size, self.is_mxfp4)
        order = None if self.order is None else self.order.to(device)
        return Matrix(values, packed=packed, order=order)


class FourBitSource:
    def packing_of(self, parts: Parts, partner: Parts | None) -> Packing | None:
        """None means unquantised. Only experts have a `partner`, which is their other matrix."""
        raise NotImplementedError

    def gather(
        self, tensors: Iterator[tuple[str, Tensor]], expected: Container[str]
    ) -> Iterator[tuple[str, Tensor | Filler]]:
        """Passes on plain tensors. A quantised weight comes once all its tensors have been read,
        under the name that it would have if it were plain. `expected` has the model's own names."""
        return tensors

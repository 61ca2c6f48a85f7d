"""How each tool lays out a matrix of four-bit integers, eight to an int32.

Each method that unpacks gives rows first. Where a tool pads its words, the result is padded too.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from sgl_prebuilt.inference.checkpoint.int4_config import Int4Config
from sgl_prebuilt.ops.common.rows import ceil_div

_PER_WORD = 8
_ONE_IN_EACH = 0x11111111


class Layout(ABC):
    #: The ends of the tensors' names. `column_groups` has the group of each column.
    codes, scales, zeros, column_groups = "qweight", "scales", "qzeros", "g_idx"
    #: The tensor that holds the matrix's own shape, if there is one.
    shape: str | None = None
    always_has_zeros = True

    @abstractmethod
    def shapes(self, rows: int, width: int, groups: int) -> dict[str, list[int]]:
        """Of the saved codes, scales and zero points."""

    @abstractmethod
    def unpack_codes(self, words: Tensor) -> Tensor: ...

    @abstractmethod
    def unpack_zeros(self, words: Tensor) -> Tensor: ...

    def unpack_scales(self, scales: Tensor) -> Tensor:
        return scales.T


class Awq(Layout):
    """A word has eight rows of one column: the even rows, and then the odd ones."""

    def shapes(self, rows: int, width: int, groups: int) -> dict[str, list[int]]:
        words = ceil_div(rows, _PER_WORD)
        return {
            self.codes: [width, words],
            self.scales: [groups, rows],
            self.zeros: [groups, words],
        }

    def unpack_codes(self, words: Tensor) -> Tensor:
        return torch.unflatten(_nibbles(words), 1, (-1, 2, 4)).mT.flatten(1).T

    def unpack_zeros(self, words: Tensor) -> Tensor:
        return self.unpack_codes(words)


class Gptq(Layout):
    """A word has eight columns of one row, or the zero points of eight rows."""

    def __init__(self, lowers_zeros: bool) -> None:
        self._lowers_zeros = lowers_zeros

    def shapes(self, rows: int, width: int, groups: int) -> dict[str, list[int]]:
        return {
            self.codes: [ceil_div(width, _PER_WORD), rows],
            self.scales: [groups, rows],
            self.zeros: [groups, ceil_div(rows, _PER_WORD)],
        }

    def unpack_codes(self, words: Tensor) -> Tensor:
        return _nibbles(words.T)

    def unpack_zeros(self, words: Tensor) -> Tensor:
        if self._lowers_zeros:
            # GPTQModel subtracts from the whole word, so a zero point of 0 borrows from the next.
            words = (words.long() + _ONE_IN_EACH).int()
        return _nibbles(words).T


class CompressedTensors(Layout):
    """As Gptq, transposed. Its numbers are signed, and are saved plus 8."""

    codes, scales, zeros = "weight_packed", "weight_scale", "weight_zero_point"
    column_groups, shape = "weight_g_idx", "weight_shape"
    always_has_zeros = False

    def shapes(self, rows: int, width: int, groups: int) -> dict[str, list[int]]:
        return {
            self.codes: [rows, ceil_div(width, _PER_WORD)],
            self.scales: [rows, groups],
            self.zeros: [ceil_div(rows, _PER_WORD), groups],
        }

    def unpack_codes(self, words: Tensor) -> Tensor:
        return _nibbles(words)

    def unpack_zeros(self, words: Tensor) -> Tensor:
        return _nibbles(words.T).T

    def unpack_scales(self, scales: Tensor) -> Tensor:
        return scales


def layout_of(config: Int4Config) -> Layout:
    if config.name == "gptq":
        return Gptq(config.lowers_zeros)
    return Awq() if config.name == "awq" else CompressedTensors()


def _nibbles(words: Tensor) -> Tensor:
    """`[rows, words]` to uint8 `[rows, 8 * words]`, with each word's lowest bits first."""
    pairs = words.contiguous().view(-1).view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).view(len(words), -1)

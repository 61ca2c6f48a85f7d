"""What an op's plan works with: the variants for its GPU, and the call's scratch memory."""

import math
from bisect import bisect_left

import torch

from sgl_prebuilt._launcher import SCRATCH_ALIGNMENT
from sgl_prebuilt.runtime.device import Device, Launch
from sgl_prebuilt.runtime.tensors import Layout

Plan = tuple[Launch, ...]


class Planner:
    """One for each plan. A plan passes it to those that it calls, so their scratch is apart."""

    __slots__ = ("device", "scratch_bytes", "shipped", "variant")

    def __init__(self, device: Device) -> None:
        self.device, self.variant, self.shipped = device, device.variant, device.shipped
        self.scratch_bytes = 0

    def smallest(self, kernel: str, constant: str, at_least: int) -> int:
        """The smallest shipped value of a constant that is enough, or else the largest."""
        values = self.shipped(kernel, constant)
        return values[bisect_left(values, at_least, 0, len(values) - 1)]

    def scratch(self, dtype: torch.dtype, rows: int, width: int | None = None) -> Layout:
        """A tensor that lives for one call, with unspecified contents."""
        row_bytes, offset = dtype.itemsize * (width or 1), self.scratch_bytes
        self.scratch_bytes += rows * row_bytes + -(rows * row_bytes) % SCRATCH_ALIGNMENT
        if width is None:
            return Layout(None, dtype, (rows,), (1,), 16, offset)
        return Layout(None, dtype, (rows, width), (width, 1), math.gcd(row_bytes, 16), offset)

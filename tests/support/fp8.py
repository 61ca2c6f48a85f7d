"""Random FP8 matrices with scales that differ widely, and their exact values."""

import torch

from support.numerics import Framed

FP8 = torch.float8_e4m3fn
#: The rows and columns that share a scale.
FORMS = {
    "tensor": (2**30, 2**30),
    "row": (1, 2**30),
    "block": (128, 128),
    "group": (1, 128),
}
WEIGHT_FORMS = ["tensor", "row", "block"]


def random_fp8(*shape, form, device, deviation=1.0):
    """The values, their scales, and the product of the two in fp64."""
    *stack, rows, width = shape
    height, span = FORMS[form]
    spread = torch.randn(shape, device=device) * 2 ** (7 * torch.rand(shape, device=device))
    values = spread.clamp(-448, 448).to(FP8)
    grid = *stack, -(-rows // height), -(-width // span)
    scales = 2 ** (3 * torch.rand(grid, device=device)) * deviation / 160
    row, column = torch.arange(rows, device=device), torch.arange(width, device=device)
    return values, scales, values.double() * scales[..., row // height, :][..., column // span]


def framed_fp8(values, offset, padding):
    return Framed(values.view(torch.uint8), offset, padding).view.view(FP8)

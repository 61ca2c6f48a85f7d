"""The C++ extension computes a series' coefficients, and the kernel sums the series."""

import torch

import sgl_prebuilt
from series_ops._taylor import exp_coefficients

kernels = sgl_prebuilt.load_kernels(__file__)


def exp(x: torch.Tensor, terms: int = 16) -> torch.Tensor:
    """For small float32 values."""
    coefficients = torch.frombuffer(exp_coefficients(terms), dtype=torch.float32).to(x.device)
    x = x.contiguous()
    out, count = torch.empty_like(x), x.numel()
    kernels.horner[lambda meta: (-(-count // meta["BLOCK"]),)](out, x, count, coefficients, terms)
    return out

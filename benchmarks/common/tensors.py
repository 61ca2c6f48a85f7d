"""Random inputs on the GPU."""

import torch

import sgl_prebuilt as sp


def randn(*shape: int, device: str = "cuda") -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def quantised(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """As FP8, with a scale for each row."""
    values = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    sp.sgl_per_token_quant_fp8(x.flatten(0, -2), values.flatten(0, -2), scales.flatten())
    return values, scales

"""Build it with pip, uv or `sgl-prebuilt build`."""

from typing import Any

import torch

import sgl_prebuilt

kernels = sgl_prebuilt.load_kernels(__file__)

_BLOCKS = (1024, 4096, 16384)


def softmax(x: torch.Tensor) -> torch.Tensor:
    """Over the last dimension."""
    x = x.contiguous()
    out, width = torch.empty_like(x), x.shape[-1]
    if width > _BLOCKS[-1]:
        raise ValueError(f"softmax takes rows of up to {_BLOCKS[-1]}, got {width}")
    block = next(block for block in _BLOCKS if block >= width)
    kernels.softmax[(x.shape[:-1].numel(),)](out, x, width, BLOCK=block)
    return out


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"matmul takes [m, k] and [k, n], got {list(a.shape)} and {list(b.shape)}")
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)

    # The tiles are not passed, so `meta` has those of this GPU's variant.
    def grid(meta: dict[str, Any]) -> tuple[int, int]:
        return -(-m // meta["TILE_M"]), -(-n // meta["TILE_N"])

    kernels.matmul[grid](c, a.contiguous(), b.contiguous(), m, n, k)
    return c

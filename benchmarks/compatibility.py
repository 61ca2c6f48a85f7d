"""Gives sgl_kernel's own compiled ops and ours the same inputs, and compares the results.

Takes the path of `sgl_kernel/sm90/common_ops.abi3.so` from a `sglang-kernel` wheel that was built
for the installed torch.
"""

import argparse
from collections.abc import Iterator

import torch
from torch import Tensor

import sgl_prebuilt as sp

Comparison = tuple[str, Tensor, Tensor]
theirs = torch.ops.sgl_kernel


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def dense() -> Iterator[Comparison]:
    x, residual, weight = randn(33, 4096), randn(33, 4096), randn(4096)
    for name in ("rmsnorm", "gemma_rmsnorm"):
        getattr(theirs, name)(out := torch.empty_like(x), x, weight, 1e-2, False)
        yield name, getattr(sp, name)(x, weight, 1e-2), out
    for name in ("fused_add_rmsnorm", "gemma_fused_add_rmsnorm"):
        a, b = torch.stack([x, residual]), torch.stack([x, residual])
        getattr(sp, name)(a[0], a[1], weight, 1e-2)
        getattr(theirs, name)(b[0], b[1], weight, 1e-2, False)
        yield name, a, b
    for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):
        getattr(theirs, name)(out := randn(33, 2048), x)
        yield name, getattr(sp, name)(x), out
    positions, cache = torch.randint(99, (33,), device="cuda"), randn(99, 64).clamp(-1, 1)
    for is_neox in (True, False):
        a, b = x.clone(), x.clone()
        sp.rotary_embedding(positions, a[:, :2048], a[:, 2048:2560], 128, cache, is_neox)
        theirs.rotary_embedding(positions, b[:, :2048], b[:, 2048:2560], 128, cache, is_neox)
        yield f"rotary_embedding, is_neox={is_neox}", a, b


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library")
    torch.ops.load_library(parser.parse_args().library)
    torch.manual_seed(0)
    failed = False
    for name, ours, expected in dense():
        error = (ours.double() - expected.double()).abs().amax(-1) / expected.double().abs().amax(
            -1
        )
        # sgl_kernel rounds some intermediate results, so halves may be two steps apart.
        allowed = 2 * max(torch.finfo(ours.dtype).eps, 1e-5) if ours.is_floating_point() else 0
        worst = float(error.max())
        failed |= not worst <= allowed
        print(f"{name:52}{'ok' if worst <= allowed else 'DIFFERS':8}worst row error {worst:.1e}")
    raise SystemExit(failed)


if __name__ == "__main__":
    main()

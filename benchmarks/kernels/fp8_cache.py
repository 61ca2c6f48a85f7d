"""Paged attention with an FP8 KV cache, beside the same call with one in bf16."""

from functools import partial

import torch

import sgl_prebuilt as sp
from benchmarks.common.tensors import randn
from benchmarks.common.timing import Checked, copies_past_l2, device_us, print_machine

HEADS, KV_HEADS, PAGE_SIZE = 32, 8, 16
#: (batch, new tokens in each sequence, its length)
CASES = (32, 1, 8192), (1, 1, 8192), (128, 1, 512), (4, 2048, 2048)


def compare(batch: int, new: int, length: int, head_dim: int) -> None:
    table = torch.randperm(batch * length // PAGE_SIZE, device="cuda").int().view(batch, -1)
    paged = [table, table.new_full((batch,), length)]
    if new > 1:
        paged.append(torch.arange(batch + 1, device="cuda").int() * new)
    op = getattr(sp, "paged_prefill_attention" if new > 1 else "paged_decode_attention")
    query, out = (randn(batch * new, HEADS, head_dim) for _ in range(2))
    first = randn(2, table.numel(), PAGE_SIZE, KV_HEADS, head_dim).to(torch.float8_e4m3fn)
    expected, times = op(query, *first.to(query.dtype), *paged), []
    for dtype in (query.dtype, first.dtype):
        caches = [first.to(dtype, copy=True) for _ in range(copies_past_l2(first.nbytes))]
        with Checked(out, expected):
            calls = [partial(op, query, *cache, *paged, out=out) for cache in caches]
            times.append(device_us(calls, launches=8, repeats=5))
    print(
        f"{batch:3} x {new:4} of {length}, heads of {head_dim:3}: bf16 {times[0]:.1f} us, "
        f"FP8 {times[1]:.1f} us ({times[1] / times[0]:.2f})",
        flush=True,
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    print_machine()
    for dim in (64, 128, 256):
        for case in CASES:
            compare(*case, dim)

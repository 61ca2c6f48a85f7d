"""The host time of each op's first call in a process, which checks and loads its kernels."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

import sgl_prebuilt as sp
from benchmarks.common.tensors import randn
from benchmarks.common.timing import print_machine, synchronize

FP8 = torch.float8_e4m3fn


def calls() -> Iterator[tuple[str, Callable[[], object]]]:
    """The inputs are made without our ops. Few tokens and many take different kernels."""
    weight, one = randn(4096, 4096), torch.ones(1, device="cuda")
    experts, cache = (randn(8, 1024, 4096), randn(8, 4096, 512)), randn(64, 16, 8, 128)
    table = torch.arange(64, dtype=torch.int32, device="cuda")[None]
    pages = cache, cache, table, table.new_tensor([1024])
    packed = sp.pack_int4(weight.gt(0).byte(), weight[:, :32], group_size=128)
    for tokens in (1, 1024):
        x, ids = randn(tokens, 4096), table.new_zeros(tokens, 2)
        query, starts = x.view(tokens, 32, 128), table.new_tensor([0, tokens])
        scaled = x.to(FP8), weight.to(FP8).T, one, one, x.dtype
        ops: dict[Callable[..., object], tuple[object, ...]] = {
            sp.fused_linear: (x, weight),
            sp.fused_linear_4bit: (x, *packed),
            sp.fp8_scaled_mm: scaled,
            sp.fused_moe: (x, *experts, ids.float(), ids),
            sp.paged_prefill_attention: (query, *pages, starts),
            sp.paged_decode_attention: (query[:1], *pages),
            sp.rmsnorm: (x, weight[0]),
            sp.silu_and_mul: (x,),
        }
        for op, arguments in ops.items():
            yield f"{op.__name__}, {tokens} tokens", partial(op, *arguments)


if __name__ == "__main__":
    print_machine()
    torch.empty(2**28, dtype=torch.uint8, device="cuda")  # so that torch's allocator has memory
    for name, call in calls():
        synchronize()
        start = time.perf_counter()
        call()
        print(f"{name}: {(time.perf_counter() - start) * 1e3:.1f} ms")

"""Paged decode attention beside both of FlashInfer's kernels.

It needs `flashinfer-python==0.6.15.post1` and `apache-tvm-ffi`, and compiles for minutes at first.
"""

from functools import partial

import flashinfer
import torch

import sgl_prebuilt as sp
from benchmarks.common.tensors import randn
from benchmarks.common.timing import Checked, copies_past_l2, device_us, print_machine

HEADS, KV_HEADS, PAGE_SIZE = 32, 8, 16


def paged(batch: int, context: int) -> tuple[torch.Tensor, torch.Tensor]:
    table = torch.randperm(batch * context // PAGE_SIZE, device="cuda").int().view(batch, -1)
    return table, table.new_full((batch,), context)


def decode(batch: int, context: int, head_dim: int) -> None:
    table, lengths = paged(batch, context)
    shape = (2, table.numel(), PAGE_SIZE, KV_HEADS, head_dim)
    size = 2 * torch.Size(shape).numel()
    caches = [tuple(randn(*shape)) for _ in range(copies_past_l2(size))]
    query, out = randn(batch, HEADS, head_dim), randn(batch, HEADS, head_dim)
    workspace = torch.zeros(2**28, dtype=torch.uint8, device="cuda")
    peers = []
    for tensor_cores in (False, True):
        peer = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "NHD", use_tensor_cores=tensor_cores, backend="fa2"
        )
        starts = torch.arange(batch + 1, device="cuda").int() * table.shape[1]
        sizes = HEADS, KV_HEADS, head_dim, PAGE_SIZE
        peer.plan(starts, table.flatten(), lengths * 0 + PAGE_SIZE, *sizes, q_data_type=query.dtype)
        peers.append(device_us([partial(peer.run, query, cache) for cache in caches]))
    calls = [
        partial(sp.paged_decode_attention, query, k, v, table, lengths, out=out) for k, v in caches
    ]
    with Checked(out, peer.run(query, caches[-1])):
        ours = device_us(calls, launches=len(calls) * -(-20 // len(calls)))
    print(
        f"decode {batch:3} x {context:5}, heads of {head_dim:3}: {ours:7.2f} us "
        f"{size / ours / 1e6:.2f} TB/s"
        f"  FlashInfer {peers[0]:7.2f}, with tensor cores {peers[1]:7.2f}"
        f"  ({ours / min(peers):.3f})",
        flush=True,
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    print_machine()
    for dim in (64, 128):
        for case in ((1, 256), (1, 16_384), (32, 256), (32, 4096), (256, 256), (256, 2048)):
            decode(*case, dim)

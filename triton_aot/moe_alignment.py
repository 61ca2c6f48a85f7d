"""MoE alignment of a few pairs in one block, along the pair axis, for any number of experts."""

import triton
import triton.language as tl
from pdl import await_predecessor


@triton.jit
def moe_align_pairs(
    topk_ids: tl.tensor,
    sorted_ids: tl.tensor,
    expert_ids: tl.tensor,
    total_out: tl.tensor,
    row_stride: tl.tensor,
    top_k: tl.tensor,
    pairs: tl.tensor,
    experts: tl.tensor,
    block_size: tl.tensor,
    fill_to: tl.tensor,
    first_bucket: tl.tensor,
    PAIRS: tl.constexpr,
    FILL: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pair = tl.arange(0, PAIRS)
    source = topk_ids + (pair // top_k).to(tl.int64) * row_stride + pair % top_k
    earlier = pair[None, :] < pair[:, None]

    await_predecessor(PDL)
    ids = tl.load(source, pair < pairs, other=-1)
    bucket = tl.where((ids >= 0) & (ids < experts), ids + 1, 0).to(tl.int32)
    kept = (pair < pairs) & (bucket >= first_bucket)

    # Every block_size-th pair of a bucket starts a block, so counting those gives bucket offsets.
    rank = tl.sum(((bucket[None, :] == bucket[:, None]) & earlier).to(tl.int32), 1)
    opens = kept & (rank % block_size == 0)
    first_block = tl.sum((opens[None, :] & (bucket[None, :] < bucket[:, None])).to(tl.int32), 1)
    total = tl.sum(opens.to(tl.int32)) * block_size

    end = tl.maximum(total, fill_to)
    for start in range(0, end, FILL):
        slot = start + tl.arange(0, FILL)
        tl.store(sorted_ids + slot, pairs, slot < end)
    tl.store(total_out, total)
    tl.store(expert_ids + first_block + rank // block_size, bucket - 1, opens)
    tl.debug_barrier()  # the pairs overwrite some of the padding
    tl.store(sorted_ids + first_block * block_size + rank, pair, kept)

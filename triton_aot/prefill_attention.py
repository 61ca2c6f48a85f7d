"""Causal attention over a paged KV cache, for any number of new tokens in each sequence."""

import triton
import triton.language as tl
from pdl import await_predecessor


@triton.jit
def find_sequence(
    starts: tl.tensor, batch: tl.tensor, tile: tl.tensor, TILE_Q: tl.constexpr
) -> tl.tensor:
    # Sequence i's tiles start at starts[i] // TILE_Q + i. That wastes at most one tile per
    # sequence, and lets the host size the grid without knowing the lengths.
    low, high = batch * 0, batch
    while (high > 1) & (tl.load(starts + high) == 0):  # padding
        high -= 1
    while high - low > 1:
        middle = (low + high) // 2
        if tl.load(starts + middle) // TILE_Q + middle <= tile:
            low = middle
        else:
            high = middle
    return low


@triton.jit
def keys_seen(length: tl.tensor, later_queries: tl.tensor) -> tl.tensor:
    # The rule of Run::seen_by, in visible_keys.cuh.
    return length - later_queries


@triton.jit
def prefill_attention(
    out: tl.tensor,
    query: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    page_table: tl.tensor,
    seq_lens: tl.tensor,
    query_starts: tl.tensor,
    sinks: tl.tensor,
    out_token_stride: tl.tensor,
    out_head_stride: tl.tensor,
    query_token_stride: tl.tensor,
    query_head_stride: tl.tensor,
    page_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    table_stride: tl.tensor,
    head_dim: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    page_inverse: tl.tensor,
    page_bits: tl.tensor,
    max_length: tl.tensor,
    tokens: tl.tensor,
    batch: tl.tensor,
    window: tl.tensor,
    has_sinks: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
    TILE_Q: tl.constexpr,
    TILE_KV: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # The last tiles see the most keys, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, head = program // heads, program % heads
    dims = tl.arange(0, DIM)[None, :]

    await_predecessor(PDL)
    sequence = find_sequence(query_starts, batch, tile, TILE_Q)
    start = tl.minimum(tl.maximum(tl.load(query_starts + sequence), 0), tokens)
    end = tl.minimum(tl.maximum(tl.load(query_starts + sequence + 1), start), tokens)
    length = tl.minimum(tl.maximum(tl.load(seq_lens + sequence), 0), max_length)
    first_row = start + (tile - start // TILE_Q - sequence) * TILE_Q
    if first_row < start or first_row >= end:
        return
    rows = first_row + tl.arange(0, TILE_Q)
    limits = keys_seen(length, end - 1 - rows)[:, None]
    wanted = (rows < end)[:, None] & (dims < head_dim)
    rows = rows.to(tl.int64)[:, None]
    q = tl.load(
        query + rows * query_token_stride + head * query_head_stride + dims, wanted, other=0.0
    )
    page_table += sequence * table_stride
    head_offset = head // group * head_stride + dims

    sink = tl.load(sinks + head, has_sinks != 0, other=float("-inf")) * 1.44269504
    peak = tl.zeros((TILE_Q,), tl.float32) + sink
    mass = tl.where(peak == float("-inf"), 0.0, 1.0)
    total = tl.zeros((TILE_Q, DIM), tl.float32)
    visible = keys_seen(length, tl.maximum(end - first_row - TILE_Q, 0))
    first_seen = tl.maximum(keys_seen(length, end - 1 - first_row), window) - window
    for first in range(first_seen, visible, TILE_KV):
        keys = first + tl.arange(0, TILE_KV)
        index = (keys.to(tl.int64) * page_inverse >> 31).to(tl.int32) >> page_bits
        page = tl.load(page_table + index, keys < visible, other=-1)
        present = (page >= 0) & (page < pages)
        offsets = (page * page_stride + (keys - index * page_size) * token_stride)[
            :, None
        ] + head_offset
        loaded = present[:, None] & (dims < head_dim)
        k = tl.load(key_cache + offsets, loaded, other=0.0)
        v = tl.load(value_cache + offsets, loaded, other=0.0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        seen = tl.where(present, keys, 2147483647)[None, :] < limits
        seen &= keys[None, :] >= tl.maximum(limits, window) - window
        scores = tl.where(seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        base = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        weights = tl.exp2(scores - base[:, None])
        decay = tl.exp2(peak - base)
        peak = new_peak
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")

    total *= tl.where(mass == 0, 0.0, 1 / mass)[:, None]
    tl.store(out + rows * out_token_stride + head * out_head_stride + dims, total, wanted)

"""Causal attention over a paged KV cache, for any number of new tokens in each sequence."""

import math
from itertools import pairwise

from torch import Tensor

from sgl_prebuilt.ops.attention.decode_attention import (
    MAX_HEAD_DIM,
    attend_to_pages,
    attention_scale,
    check_attention,
)
from sgl_prebuilt.ops.attention.hopper_prefill_attention import plan_hopper_prefill
from sgl_prebuilt.ops.attention.kv_store import CACHE_SHAPE
from sgl_prebuilt.ops.common.rows import empty_like
from sgl_prebuilt.runtime.contract import FLOATS, INT32, Spec
from sgl_prebuilt.runtime.op import declare
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout


def paged_prefill_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    query_starts: Tensor,
    scale: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """As `paged_decode_attention`, for any number of new tokens in each sequence.

    Rows `query_starts[i]` to `query_starts[i + 1]` of `query` are the last tokens of sequence `i`,
    and each sees the cache up to itself. Rows that no sequence has are not written.

    Hopper's kernel needs heads of up to 128, a page size of 16, 32, 64 and so on, at most 64 query
    heads for each KV head, and a positive `scale`. Only it splits the keys across blocks, so with a
    few new tokens after long prefixes the portable kernel leaves most of the GPU idle.
    """
    if out is None:
        out = empty_like(query)
    _paged_prefill_attention(
        query, key_cache, value_cache, page_table, seq_lens, query_starts, scale, out
    )
    return out


def _check(
    query: Layout,
    keys: Layout,
    values: Layout,
    table: Layout,
    _lengths: Layout,
    starts: Layout,
    *_others: object,
) -> None:
    check_attention(query, keys, values, table)
    if starts.shape[0] != table.shape[0] + 1:
        raise ValueError(
            f"query_starts must have {table.shape[0] + 1} elements, got {starts.shape[0]}"
        )


def _plan(
    planner: Planner,
    query: Layout,
    keys: Layout,
    values: Layout,
    table: Layout,
    seq_lens: Layout,
    starts: Layout,
    scale: float | None,
    out: Layout,
) -> Plan:
    (tokens, heads, head_dim), (pages, page_size, kv_heads, _) = query.shape, keys.shape
    batch, page_bits = table.shape[0], page_size.bit_length() - 1
    if not (tokens and heads and batch):
        return ()
    log2_scale = attention_scale(scale, head_dim) * math.log2(math.e)
    tensors = query, keys, values, table, seq_lens, starts
    if plan := plan_hopper_prefill(planner, *tensors, log2_scale, out):
        return plan
    shape = "general"
    aligned = query.alignment == keys.alignment == values.alignment == out.alignment == 16
    if aligned and query.dtype.itemsize == 2 and head_dim % 8 == 0 and page_size == 1 << page_bits:
        dim = planner.smallest("prefill_attention", "DIM", head_dim)
        if dim < MAX_HEAD_DIM:  # only the general variant is that wide
            shape = f"dim{dim}"
    kernel = planner.variant("prefill_attention", f"{TYPE_NAMES[query.dtype]}_{shape}")
    return (
        kernel.launch(
            ((tokens // kernel.constants["TILE_Q"] + batch) * heads,),
            out=out,
            query=query,
            key_cache=keys,
            value_cache=values,
            page_table=table,
            seq_lens=seq_lens,
            query_starts=starts,
            out_token_stride=out.strides[0],
            out_head_stride=out.strides[1],
            query_token_stride=query.strides[0],
            query_head_stride=query.strides[1],
            page_stride=keys.strides[0],
            token_stride=keys.strides[1],
            head_stride=keys.strides[2],
            table_stride=table.strides[0],
            head_dim=head_dim,
            pages=pages,
            page_size=page_size,
            page_bits=page_bits,
            max_length=table.shape[1] * page_size,
            tokens=tokens,
            batch=batch,
            heads=heads,
            group=heads // kv_heads,
            scale=log2_scale,
        ),
    )


def _reference(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    seq_lens: Tensor,
    starts: Tensor,
    scale: float | None,
    out: Tensor,
) -> None:
    runs = pairwise(starts.clamp(0, len(query)).tolist())
    for pages, length, (start, end) in zip(table, seq_lens.tolist(), runs, strict=True):
        out[start:end] = attend_to_pages(query[start:end], keys, values, pages, length, scale)


_paged_prefill_attention = declare(
    paged_prefill_attention,
    {
        "query": Spec(FLOATS, "tokens heads head_dim"),
        "key_cache": Spec("query", CACHE_SHAPE),
        "value_cache": Spec("query", CACHE_SHAPE),
        "page_table": Spec(INT32, "batch max_pages"),
        "seq_lens": Spec(INT32, "batch"),
        "query_starts": Spec(INT32, "starts"),
        "out": Spec("query", "tokens heads head_dim", written=True),
    },
    check=_check,
    plan=_plan,
    reference=_reference,
)

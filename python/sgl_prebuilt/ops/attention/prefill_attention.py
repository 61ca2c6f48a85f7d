"""Causal attention over a paged KV cache, for any number of new tokens in each sequence."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from sgl_prebuilt.ops.attention.decode_launch import plan_rows_alone, suits_rows_alone
from sgl_prebuilt.ops.attention.hopper_prefill_attention import plan_hopper_prefill
from sgl_prebuilt.ops.attention.paged_cache import (
    MAX_HEAD_DIM,
    SEQUENCES_SPECS,
    SINKS,
    cache_specs,
    sequences_of,
)
from sgl_prebuilt.ops.attention.visible_keys import attend, log2_scale
from sgl_prebuilt.ops.common.rows import empty_like, fits_vectors
from sgl_prebuilt.runtime.contract import FLOATS, INT32, Spec
from sgl_prebuilt.runtime.op import Operand, declare
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES


def paged_prefill_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    query_starts: Tensor,
    scale: float | None = None,
    out: Tensor | None = None,
    *,
    window: int | None = None,
    sinks: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> Tensor:
    """As `paged_decode_attention`, for any number of new tokens in each sequence.

    Rows `query_starts[i]` to `query_starts[i + 1]` of `query` are the last tokens of sequence `i`,
    and each sees the cache up to itself. Rows that no sequence has are not written. The starts
    must not decrease, except that they may be padded with zeros.

    Hopper's kernel takes any page size and GQA ratio. It needs aligned bf16 or fp16 heads whose
    size is a multiple of 8, and a positive `scale`. Only it splits the keys across blocks, so with
    a few new tokens after long prefixes the portable kernel leaves most of the GPU idle. With no
    more rows than sequences, any GPU takes each row as a decode step would. A `page_table` that is
    no wider than needed saves short prompts a launch or two.

    Without Hopper's kernel, each row reads an FP8 cache by itself, which is slow for long prompts.
    """
    if out is None:
        out = empty_like(query)
    _paged_prefill_attention(
        query,
        key_cache,
        value_cache,
        page_table,
        seq_lens,
        query_starts,
        scale,
        out,
        window,
        sinks,
        k_scale,
        v_scale,
    )
    return out


class _Call(NamedTuple):
    query: Operand
    key_cache: Operand
    value_cache: Operand
    page_table: Operand
    seq_lens: Operand
    query_starts: Operand
    scale: float | None
    out: Operand
    window: int | None
    sinks: Operand | None
    k_scale: float
    v_scale: float


def _check(call: _Call) -> None:
    sequences = sequences_of(call)
    sequences.check(call.query.dtype, *call.query.shape[1:])
    if (starts := call.query_starts.shape[0]) != (wanted := sequences.batch + 1):
        raise ValueError(f"query_starts must have {wanted} elements, got {starts}")


def _plan(planner: Planner, call: _Call) -> Plan:
    query, sequences, out = call.query, sequences_of(call), call.out
    (tokens, heads, head_dim), cache = query.shape, sequences.cache
    if not (tokens and heads and sequences.batch):
        return ()
    given = query, sequences, call.scale, call.sinks, out
    alone = partial(plan_rows_alone, planner, *given, starts=call.query_starts)
    if suits_rows_alone(planner, query, sequences):
        return alone()
    scale = log2_scale(call.scale, head_dim) * cache.key_scale
    if plan := plan_hopper_prefill(
        planner, query, sequences, call.query_starts, scale, call.sinks, out
    ):
        return plan
    if cache.is_fp8:
        return alone()
    shape = "general"
    if query.dtype.itemsize == 2 and fits_vectors(head_dim, query, *cache.tensors, out):
        dim = planner.smallest("prefill_attention", "DIM", head_dim)
        if dim < MAX_HEAD_DIM:  # only the general variant is that wide
            shape = f"dim{dim}"
    kernel = planner.variant("prefill_attention", f"{TYPE_NAMES[query.dtype]}_{shape}")
    return (
        kernel.launch(
            ((tokens // kernel.constants["TILE_Q"] + sequences.batch) * heads,),
            out=out,
            query=query,
            **cache.launch_arguments(),
            **sequences.launch_arguments(),
            query_starts=call.query_starts,
            out_token_stride=out.strides[0],
            out_head_stride=out.strides[1],
            query_token_stride=query.strides[0],
            query_head_stride=query.strides[1],
            head_dim=head_dim,
            tokens=tokens,
            heads=heads,
            group=heads // cache.kv_heads,
            scale=scale,
            sinks=call.sinks,
            has_sinks=call.sinks is not None,
        ),
    )


def _reference(call: _Call) -> None:
    sequences = sequences_of(call)
    runs = pairwise(call.query_starts.clamp(0, len(call.query)).tolist())
    for i, (start, end) in enumerate(runs):
        call.out[start:end] = attend(call.query[start:end], sequences, i, call.scale, call.sinks)


_paged_prefill_attention = declare(
    paged_prefill_attention,
    {
        "query": Spec(FLOATS, "tokens heads head_dim"),
        **cache_specs(),
        **SEQUENCES_SPECS,
        "query_starts": Spec(INT32, "starts"),
        "out": Spec("query", "tokens heads head_dim", written=True),
        "sinks": SINKS,
    },
    arguments=_Call,
    check=_check,
    plan=_plan,
    reference=_reference,
)

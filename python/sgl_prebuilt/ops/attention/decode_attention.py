"""Attention of one new token per sequence over a paged KV cache."""

from typing import NamedTuple

from torch import Tensor

from sgl_prebuilt.ops.attention.decode_launch import plan_rows_alone
from sgl_prebuilt.ops.attention.paged_cache import (
    SEQUENCES_SPECS,
    SINKS,
    cache_specs,
    sequences_of,
)
from sgl_prebuilt.ops.attention.visible_keys import attend
from sgl_prebuilt.ops.common.rows import empty_like
from sgl_prebuilt.runtime.contract import FLOATS, Spec
from sgl_prebuilt.runtime.op import Operand, declare
from sgl_prebuilt.runtime.planner import Plan, Planner


def paged_decode_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    scale: float | None = None,
    out: Tensor | None = None,
    *,
    window: int | None = None,
    sinks: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> Tensor:
    """`softmax(scale * q . K) V` over the first `seq_lens[i]` tokens on the pages `page_table[i]`.

    `query` is `[batch, heads, head_dim]`, and the caches are as for `store_kv`. `scale` defaults to
    `head_dim ** -0.5`. Tokens on a page that the cache does not have are left out, and a sequence
    with no tokens gives zeros.

    With a `window`, a query sees only the last so many tokens, its own among them, and no page
    before those is read. `sinks` is fp32 `[heads]`. Each is one more score in its head's softmax,
    which is not scaled and has no value. The scales of an FP8 cache are as for `store_kv`.

    `page_table` `[batch, max_pages]` and `seq_lens` `[batch]` are int32. Aligned bf16 and fp16
    heads whose size is a multiple of 8 use tensor cores. The kernel itself shares the keys among
    the SMs, so a launch that is captured in a CUDA graph suits every set of lengths.
    """
    if out is None:
        out = empty_like(query)
    _paged_decode_attention(
        query,
        key_cache,
        value_cache,
        page_table,
        seq_lens,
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
    scale: float | None
    out: Operand
    window: int | None
    sinks: Operand | None
    k_scale: float
    v_scale: float


def _check(call: _Call) -> None:
    sequences_of(call).check(call.query.dtype, *call.query.shape[1:])


def _plan(planner: Planner, call: _Call) -> Plan:
    return plan_rows_alone(
        planner, call.query, sequences_of(call), call.scale, call.sinks, call.out
    )


def _reference(call: _Call) -> None:
    sequences = sequences_of(call)
    for i in range(len(call.query)):
        call.out[i : i + 1] = attend(call.query[i : i + 1], sequences, i, call.scale, call.sinks)


_paged_decode_attention = declare(
    paged_decode_attention,
    {
        "query": Spec(FLOATS, "batch heads head_dim"),
        **cache_specs(),
        **SEQUENCES_SPECS,
        "out": Spec("query", "batch heads head_dim", written=True),
        "sinks": SINKS,
    },
    arguments=_Call,
    check=_check,
    plan=_plan,
    reference=_reference,
)

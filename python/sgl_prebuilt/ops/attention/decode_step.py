"""All of a decode step between the QKV projection and the output projection, for the engine."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgl_prebuilt.ops.attention.decode_attention import paged_decode_attention
from sgl_prebuilt.ops.attention.decode_launch import NewToken, plan_rows_alone
from sgl_prebuilt.ops.attention.paged_cache import (
    SEQUENCES_SPECS,
    SINKS,
    cache_specs,
    sequences_of,
)
from sgl_prebuilt.ops.attention.rope_store import check_qkv, rope_and_store_kv
from sgl_prebuilt.runtime.contract import FLOAT32, FLOATS, Spec
from sgl_prebuilt.runtime.op import Operand, declare
from sgl_prebuilt.runtime.planner import Plan, Planner


def rope_and_attend(
    qkv: Tensor,
    cos_sin_cache: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    q_norm_weight: Tensor | None,
    k_norm_weight: Tensor | None,
    eps: float,
    scale: float,
    out: Tensor,
    *,
    window: int | None = None,
    sinks: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    norm_offset: float = 0.0,
) -> None:
    """`rope_and_store_kv` for each sequence's last token, then `paged_decode_attention`.

    `qkv` stays as it is. Every other input is read while the kernels before this one still run, so
    it must have been written before them, or in an earlier step.
    """
    _rope_and_attend(
        *(qkv, cos_sin_cache, key_cache, value_cache, page_table, seq_lens),
        *(q_norm_weight, k_norm_weight, eps, scale, out, window, sinks, k_scale, v_scale),
        norm_offset,
    )


class _Call(NamedTuple):
    qkv: Operand
    cos_sin: Operand
    key_cache: Operand
    value_cache: Operand
    page_table: Operand
    seq_lens: Operand
    query_gains: Operand | None
    key_gains: Operand | None
    eps: float
    scale: float
    out: Operand
    window: int | None
    sinks: Operand | None
    k_scale: float
    v_scale: float
    norm_offset: float


def _check(call: _Call) -> None:
    sequences, (_, heads, head_dim) = sequences_of(call), call.out.shape
    check_qkv(call.qkv, sequences.cache)
    sequences.check(call.qkv.dtype, heads, head_dim)
    if heads != (wanted := call.qkv.shape[1] - 2 * sequences.cache.kv_heads):
        raise ValueError(f"out must have the {wanted} query heads of qkv, got {heads}")


def _plan(planner: Planner, call: _Call) -> Plan:
    token = NewToken(call.cos_sin, call.query_gains, call.key_gains, call.eps, call.norm_offset)
    return plan_rows_alone(
        planner, call.qkv, sequences_of(call), call.scale, call.sinks, call.out, token=token
    )


def _reference(call: _Call) -> None:
    qkv, sequences, out = call.qkv.clone(), sequences_of(call), call.out
    slots = [sequences.slots_of(i) for i in range(len(qkv))]
    positions = torch.tensor([len(own) - 1 for own in slots], dtype=torch.int64)
    last_slots = positions.new_tensor([int(own[-1]) if len(own) else -1 for own in slots])
    given = qkv, positions, call.cos_sin, call.key_cache, call.value_cache, last_slots
    scales: dict[str, Any] = {"k_scale": call.k_scale, "v_scale": call.v_scale}
    norms = call.query_gains, call.key_gains, call.eps
    rope_and_store_kv(*given, *norms, norm_offset=call.norm_offset, **scales)
    paged = call.key_cache, call.value_cache, call.page_table, call.seq_lens
    paged_decode_attention(
        qkv[:, : out.shape[1]],
        *paged,
        call.scale,
        out,
        window=call.window,
        sinks=call.sinks,
        **scales,
    )


_rope_and_attend = declare(
    rope_and_attend,
    {
        "qkv": Spec(FLOATS, "batch all_heads head_dim"),
        "cos_sin_cache": Spec(FLOAT32, "positions head_dim"),
        **cache_specs(written=True),
        **SEQUENCES_SPECS,
        "q_norm_weight": Spec("qkv", "head_dim"),
        "k_norm_weight": Spec("qkv", "head_dim"),
        "out": Spec("qkv", "batch heads head_dim", written=True),
        "sinks": SINKS,
    },
    arguments=_Call,
    check=_check,
    plan=_plan,
    reference=_reference,
)

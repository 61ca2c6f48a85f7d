"""The steps between a fused QKV projection and attention, in one launch."""

from typing import NamedTuple

import torch
from torch import Tensor

from sgl_prebuilt.ops.attention.paged_cache import (
    MAX_HEAD_DIM,
    PagedCache,
    cache_of,
    cache_specs,
)
from sgl_prebuilt.ops.attention.rotary import rotary_reference
from sgl_prebuilt.ops.common.rows import blocks_in_y_and_z
from sgl_prebuilt.ops.norm.norm import normalise
from sgl_prebuilt.runtime.contract import FLOAT32, FLOATS, INDICES, Spec
from sgl_prebuilt.runtime.op import Operand, declare
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout


def rope_and_store_kv(
    qkv: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    norm_offset: float = 0.0,
) -> None:
    """An optional `rmsnorm` of each query and key head, NeoX `rotary_embedding`, then `store_kv`.

    `qkv` is `[tokens, heads + 2 * kv_heads, head_dim]`, and its queries and keys change in place.
    `cos_sin_cache` is fp32, and covers the whole head. `norm_offset` is added to the norms' weights
    in fp32, and is 1 for Gemma.
    """
    _rope_and_store_kv(
        *(qkv, positions, cos_sin_cache, key_cache, value_cache, slots),
        *(q_norm_weight, k_norm_weight, eps, k_scale, v_scale, norm_offset),
    )


class _Call(NamedTuple):
    qkv: Operand
    positions: Operand
    cos_sin: Operand
    key_cache: Operand
    value_cache: Operand
    slots: Operand
    query_gains: Operand | None
    key_gains: Operand | None
    eps: float
    k_scale: float
    v_scale: float
    norm_offset: float


def _check(call: _Call) -> None:
    cache = cache_of(call)
    cache.check(call.qkv.dtype)
    check_qkv(call.qkv, cache)


def check_qkv(qkv: Layout, cache: PagedCache) -> None:
    _, heads, head_dim = qkv.shape
    if not 0 < 2 * cache.kv_heads <= heads:
        raise ValueError(
            f"qkv must have the query heads, then {cache.kv_heads} key heads and as many value "
            f"heads, got {heads} heads in all"
        )
    if head_dim % 2 or not 0 < head_dim <= MAX_HEAD_DIM:
        raise ValueError(
            f"the head_dim of qkv must be even, at most {MAX_HEAD_DIM}, got {head_dim}"
        )


def _plan(planner: Planner, call: _Call) -> Plan:
    qkv, angles, cache = call.qkv, call.cos_sin, cache_of(call)
    tokens, heads, head_dim = qkv.shape
    if not tokens:
        return ()
    operands = (qkv, angles, *cache.tensors, call.query_gains or qkv, call.key_gains or qkv)
    aligned = min(operand.alignment for operand in operands) >= 8
    shape = "vector" if aligned and head_dim % 4 == 0 and head_dim <= 128 else "general"
    kernel = planner.variant(
        "rope_store", f"{TYPE_NAMES[qkv.dtype]}{'_fp8' * cache.is_fp8}_{shape}"
    )
    return (
        kernel.launch(
            (tokens, *blocks_in_y_and_z(heads, kernel.threads // 32, "heads")),
            qkv=qkv,
            positions=call.positions,
            cos_sin=angles,
            **cache.launch_arguments(),
            slots=call.slots,
            query_gains=call.query_gains,
            key_gains=call.key_gains,
            positions_are_int64=call.positions.dtype is torch.int64,
            slots_are_int64=call.slots.dtype is torch.int64,
            qkv_token_stride=qkv.strides[0],
            qkv_head_stride=qkv.strides[1],
            cos_sin_stride=angles.strides[0],
            cached_positions=angles.shape[0],
            query_heads=heads - 2 * cache.kv_heads,
            kv_heads=cache.kv_heads,
            head_dim=head_dim,
            eps=call.eps,
            gain_offset=call.norm_offset,
            **cache.scale_arguments(),
        ),
    )


def _reference(call: _Call) -> None:
    qkv, cache = call.qkv, cache_of(call)
    kv_heads = cache.kv_heads
    q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    for heads, gains in ((q, call.query_gains), (k, call.key_gains)):
        exact = heads.float()
        if gains is not None:
            exact = normalise(exact, gains, call.norm_offset, call.eps)
        rotary_reference(call.positions, exact, None, qkv.shape[2], call.cos_sin, True)
        heads.copy_(exact)
    cache.store(k, v, call.slots)


_rope_and_store_kv = declare(
    rope_and_store_kv,
    {
        "qkv": Spec(FLOATS, "tokens all_heads head_dim", written=True),
        "positions": Spec(INDICES, "tokens"),
        "cos_sin_cache": Spec(FLOAT32, "positions head_dim"),
        **cache_specs(written=True),
        "slots": Spec(INDICES, "tokens"),
        "q_norm_weight": Spec("qkv", "head_dim"),
        "k_norm_weight": Spec("qkv", "head_dim"),
    },
    arguments=_Call,
    check=_check,
    plan=_plan,
    reference=_reference,
)

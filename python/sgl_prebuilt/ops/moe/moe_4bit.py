"""`fused_moe` for experts whose weights have four bits."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sgl_prebuilt.errors import UnsupportedError
from sgl_prebuilt.ops.common.packed_weights import PackedWeight, check_packed, packed_specs
from sgl_prebuilt.ops.common.rows import ceil_div, empty_like
from sgl_prebuilt.ops.gemm.packed_job import (
    PackedJob,
    TokenBlocks,
    plan_portable,
    plan_tiled,
    takes_packed,
    tiled_tokens,
)
from sgl_prebuilt.ops.moe.moe_alignment import MAX_EXPERTS, Alignment, slots_needed
from sgl_prebuilt.ops.moe.moe_reduce import plan_sum, sum_reference
from sgl_prebuilt.runtime.contract import FLOAT32, FLOATS, INT32, Spec
from sgl_prebuilt.runtime.op import Operand, declare
from sgl_prebuilt.runtime.planner import Plan, Planner


def fused_moe_4bit(
    hidden_states: Tensor,
    w1: Tensor,
    w1_scales: Tensor,
    w1_zeros: Tensor | None,
    w1_width: int,
    w1_group_size: int,
    w1_is_mxfp4: bool,
    w2: Tensor,
    w2_scales: Tensor,
    w2_zeros: Tensor | None,
    w2_width: int,
    w2_group_size: int,
    w2_is_mxfp4: bool,
    topk_weights: Tensor,
    topk_ids: Tensor,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    gate_alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    out: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """`fused_moe` with two PackedWeights, as in `fused_moe_4bit(x, *w1, *w2, weights, ids)`.

    `w1` and `w1_bias` have all of an expert's gate rows first, and then its up rows. The biases are
    `[experts, rows]`. The activation is `gate * sigmoid(gate_alpha * gate) * (up + up_offset)`,
    after the gate is cut to at most `limit`, and `up` to within `limit` of zero. gpt-oss has
    `gate_alpha=1.702`, `limit=7.0` and `up_offset=1.0`.

    `topk_weights` is fp32 and `topk_ids` int32, and both are contiguous. A GPU needs bf16 or fp16
    rows that are aligned and sized to 16 bytes. Hopper reads an expert once for every 128 of its
    pairs, and other GPUs once for every 16.
    """
    if out is None:
        out = empty_like(hidden_states)
    _fused_moe_4bit(
        *(hidden_states, w1, w1_scales, w1_zeros, w1_width, w1_group_size, w1_is_mxfp4),
        *(w2, w2_scales, w2_zeros, w2_width, w2_group_size, w2_is_mxfp4, topk_weights, topk_ids),
        *(w1_bias, w2_bias, gate_alpha, limit, up_offset, out, residual, scale),
    )
    return out


class _Call(NamedTuple):
    hidden: Operand
    w1: PackedWeight
    w2: PackedWeight
    weights: Operand
    ids: Operand
    w1_bias: Operand | None
    w2_bias: Operand | None
    gate_alpha: float
    limit: float | None
    up_offset: float
    out: Operand
    residual: Operand | None
    scale: float

    @property
    def intermediate(self) -> int:
        return self.w1.values.shape[1] // 2  # type: ignore[no-any-return]


def _bundle(hidden: Operand, *others: Operand) -> _Call:
    return _Call(hidden, PackedWeight(*others[:6]), PackedWeight(*others[6:12]), *others[12:])


def _check(call: _Call) -> None:
    (experts, rows, _), top_k = call.w1.values.shape, call.ids.shape[1]
    if not 0 < experts <= MAX_EXPERTS:
        raise ValueError(f"w1 must have from 1 to {MAX_EXPERTS} experts, got {experts}")
    if rows % 2:
        raise ValueError(f"w1 must have as many gate rows as up rows, got {rows} in all")
    check_packed("w1", call.w1, call.hidden.shape[1])
    check_packed("w2", call.w2, call.intermediate)
    if top_k == 0:
        raise ValueError("topk_ids must have at least one expert for each token")
    for name, layout in (("topk_weights", call.weights), ("topk_ids", call.ids)):
        if layout.shape[0] > 1 and layout.strides[0] != top_k:
            raise ValueError(f"{name} must be contiguous, got strides {layout.strides}")
    if call.limit is not None and not call.limit > 0:
        raise ValueError(f"limit must be positive, got {call.limit}")


def _plan(planner: Planner, call: _Call) -> Plan:
    if 0 in call.out.shape:
        return ()
    (tokens, top_k), width = call.ids.shape, call.out.shape[1]
    pairs, dtype = tokens * top_k, call.out.dtype
    activated = planner.scratch(dtype, pairs, call.intermediate)
    down = planner.scratch(dtype, pairs, width)
    if not (takes_packed(call.hidden) and takes_packed(activated)):
        raise UnsupportedError(
            "a GPU needs bf16 or fp16 rows that are aligned and sized to 16 bytes, got "
            f"{dtype} with {width} and {call.intermediate} columns"
        )
    first = PackedJob(
        *(call.hidden, call.w1, activated, call.w1_bias),
        gated=True,
        pairs_per_row=top_k,
        gate_alpha=call.gate_alpha,
        limit=call.limit or math.inf,
        up_offset=call.up_offset,
    )
    second = PackedJob(activated, call.w2, down, call.w2_bias, pair_weights=call.weights)
    tiled = tiled_tokens(planner, first) and tiled_tokens(planner, second)
    sorting, blocks = _group_pairs(
        planner, call, tiled or planner.shipped("packed_linear", "kTokens")
    )
    plan = plan_tiled if tiled else plan_portable
    by_token = down._replace(shape=(tokens, top_k, width), strides=(top_k * width, width, 1))
    products = *plan(planner, first, blocks), *plan(planner, second, blocks)
    return (*sorting, *products, *plan_sum(planner, by_token, call.out, call.residual, call.scale))


def _group_pairs(planner: Planner, call: _Call, sizes: list[int]) -> tuple[Plan, TokenBlocks]:
    """`sizes` has the pairs that a block can take, in ascending order."""
    (tokens, top_k), experts = call.ids.shape, call.w1.values.shape[0]
    pairs = tokens * top_k
    # With so few pairs, sorting them takes longer than reading an expert twice now and then.
    if tokens == 1 or 4 * pairs <= experts:
        return (), TokenBlocks(sizes[0], pairs, pairs, call.ids)
    mean = pairs / experts
    usual_most = math.ceil(mean + 2 * math.sqrt(mean))
    size = next((size for size in sizes if size >= usual_most), sizes[-1])
    slots = slots_needed(pairs, experts, size)
    lengths = slots, slots // size, 1
    sorted_ids, expert_ids, total = (planner.scratch(torch.int32, length) for length in lengths)
    alignment = Alignment(call.ids, size, experts, sorted_ids, expert_ids, total)
    alignment.check()
    busy = math.ceil(experts * (1 - math.exp(-mean))) * ceil_div(usual_most, size)
    blocks = TokenBlocks(size, slots // size, busy, expert_ids, sorted_ids, total)
    return alignment.plan(planner), blocks


def _reference(call: _Call) -> None:
    dtype, limit = call.out.dtype, call.limit or math.inf
    down = call.out.new_zeros((*call.ids.shape, call.out.shape[1]))

    def product(x: Tensor, weight: PackedWeight, bias: Tensor | None, expert: int) -> Tensor:
        zeros = None if weight.zeros is None else weight.zeros[expert]
        own = PackedWeight(weight.values[expert], weight.scales[expert], zeros, *weight[3:])
        return x.float() @ own.dequantise().float().T + (
            0 if bias is None else bias[expert].float()
        )

    for expert in call.ids.unique().tolist():
        if 0 <= expert < len(call.w1.values):
            pairs = (call.ids == expert).nonzero(as_tuple=True)
            gate, up = product(call.hidden[pairs[0]], call.w1, call.w1_bias, expert).chunk(2, 1)
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + call.up_offset
            activated = (gate * (call.gate_alpha * gate).sigmoid() * up).to(dtype)
            own = product(activated, call.w2, call.w2_bias, expert)
            down[pairs] = (own * call.weights[pairs][:, None]).to(dtype)
    sum_reference(down, call.out, call.residual, call.scale)


_fused_moe_4bit = declare(
    fused_moe_4bit,
    {
        "hidden_states": Spec(FLOATS, "tokens hidden"),
        **packed_specs("w1", "hidden_states", "gate_up", "experts"),
        **packed_specs("w2", "hidden_states", "hidden", "experts"),
        "topk_weights": Spec(FLOAT32, "tokens top_k"),
        "topk_ids": Spec(INT32, "tokens top_k"),
        "w1_bias": Spec("hidden_states", "experts gate_up"),
        "w2_bias": Spec("hidden_states", "experts hidden"),
        "out": Spec("hidden_states", "tokens hidden", written=True),
        "residual": Spec("hidden_states", "tokens hidden"),
    },
    arguments=_bundle,
    check=_check,
    plan=_plan,
    reference=_reference,
)

"""The experts of an MoE layer as one op: several launches from one plan."""

from typing import NamedTuple

import torch
from torch import Tensor

from sgl_prebuilt.ops.common.fp8_scales import FP8, SCALES, check_weight, find_scales
from sgl_prebuilt.ops.common.hopper_panels import fits_panels
from sgl_prebuilt.ops.common.rows import empty_like
from sgl_prebuilt.ops.moe.grouped_product import GroupedProduct
from sgl_prebuilt.ops.moe.hopper_experts import Way, choose_way, plan_hopper_experts
from sgl_prebuilt.ops.moe.hopper_moe_gemm import MOST_ELEMENTS, suits_hopper
from sgl_prebuilt.ops.moe.moe_alignment import MAX_EXPERTS, Alignment, moe_align, slots_needed
from sgl_prebuilt.ops.moe.moe_gemm import moe_grouped_gemm, plan_gemm
from sgl_prebuilt.ops.moe.moe_reduce import plan_sum, sum_reference
from sgl_prebuilt.ops.norm.activation import moe_silu_and_mul, plan_activation
from sgl_prebuilt.runtime.contract import FLOATS, INDICES, Spec
from sgl_prebuilt.runtime.op import Operand, declare
from sgl_prebuilt.runtime.planner import Plan, Planner

#: Up to this many pairs for each expert, the time goes to reading the weights.
_FEW_PAIRS = 12


def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    out: Tensor | None = None,
    *,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    fp8_inputs: bool = False,
    residual: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """For each token, the weighted sum over its experts of `w2 @ (silu(gate) * up)`.

    `w1` is `[experts, 2 * intermediate, hidden]`, gates first, and `w2` is
    `[experts, hidden, intermediate]`. A pair whose id is not an expert adds nothing. FP8 weights
    need their scales, which have for each expert what `fused_linear` takes. `fp8_inputs` lets it
    round the products' inputs to FP8 too, where that is faster.

    The result is `residual + scale * that sum`, and `out` may be `residual`.

    Intermediate results are rounded to the input's type, and take up to about `tokens * top_k * (3
    * intermediate + hidden)` elements of scratch memory. `fp8_inputs` adds FP8 copies of the
    products' inputs. Hopper's kernel is used for 16-bit weights, and with `fp8_inputs` above 12
    pairs for each expert. There are no floating-point atomics, so the result is repeatable.
    """
    if out is None:
        out = empty_like(hidden_states)
    _fused_moe(
        *(hidden_states, w1, w2, topk_weights, topk_ids, out),
        *(w1_scale, w2_scale, fp8_inputs, residual, scale),
    )
    return out


def block_size_for(pairs: int, experts: int) -> int:
    """Large enough that an average expert fits one block, but not so large that most is padding."""
    return 16 if pairs <= _FEW_PAIRS * experts else 64 if pairs <= 64 * experts else 128


class _Call(NamedTuple):
    hidden: Operand
    w1: Operand
    w2: Operand
    weights: Operand
    ids: Operand
    out: Operand
    w1_scale: Operand | None
    w2_scale: Operand | None
    fp8_inputs: bool
    residual: Operand | None
    scale: float


def _check(call: _Call) -> None:
    for name, matrices, own in (("w1", call.w1, call.w1_scale), ("w2", call.w2, call.w2_scale)):
        check_weight(name, matrices, call.hidden)
        find_scales(f"{name}_scale", own, matrices)
    experts, _, intermediate = call.w2.shape
    if not 0 < experts <= MAX_EXPERTS:
        raise ValueError(f"w1 must have from 1 to {MAX_EXPERTS} experts, got {experts}")
    if intermediate == 0 or call.w1.shape[1] != 2 * intermediate:
        raise ValueError(
            f"w1 must have a gate and an up row for each of the {intermediate} columns of w2, "
            f"got {call.w1.shape[1]} rows"
        )
    if call.ids.shape[1] == 0:
        raise ValueError(
            f"topk_ids must have at least one expert for each token, got {list(call.ids.shape)}"
        )


def _plan(planner: Planner, call: _Call) -> Plan:
    if 0 in call.out.shape:
        return ()
    (tokens, top_k), (experts, width, intermediate) = call.ids.shape, call.w2.shape
    pairs, dtype = tokens * top_k, call.out.dtype
    rounds = call.fp8_inputs and pairs > _FEW_PAIRS * experts
    on_hopper = pairs * max(width, intermediate) < MOST_ELEMENTS and all(
        suits_hopper(planner, weights, scales, rounds, call.hidden)
        for weights, scales in ((call.w1, call.w1_scale), (call.w2, call.w2_scale))
    )
    way, block_size = None, block_size_for(pairs, experts)
    if on_hopper and call.weights.dtype is torch.float32:
        way, block_size = choose_way(tokens, pairs, call.w1, call.w2)
    slots = slots_needed(pairs, experts, block_size)
    sorted_ids, expert_ids, total = (
        planner.scratch(torch.int32, n) for n in (slots, slots // block_size, 1)
    )
    alignment = Alignment(call.ids, block_size, experts, sorted_ids, expert_ids, total)
    alignment.check()
    rows = slots if way is Way.SORTED else pairs
    activated = planner.scratch(dtype, rows, intermediate)
    has_sum = top_k > 1 or call.residual or call.scale != 1
    is_direct = not has_sum and way in (Way.GATHERED, Way.WIDE) and fits_panels(call.out)
    down = call.out if is_direct else planner.scratch(dtype, rows, width)
    blocks = sorted_ids, expert_ids, total, block_size
    first = GroupedProduct(call.hidden, call.w1, *blocks, top_k, activated, call.w1_scale)
    second = GroupedProduct(activated, call.w2, *blocks, 1, down, call.w2_scale)
    if way:
        products = plan_hopper_experts(planner, way, first, second, call.weights)
    else:
        gate_up = planner.scratch(dtype, pairs, 2 * intermediate)
        products = (
            *plan_gemm(planner, first._replace(out=gate_up), rounds),
            *plan_activation("halves", planner, gate_up, activated, call.weights),
            *plan_gemm(planner, second, rounds),
        )
    by_token = down._replace(shape=(tokens, top_k, width), strides=(top_k * width, width, 1))
    adding = () if is_direct else plan_sum(planner, by_token, call.out, call.residual, call.scale)
    return (*alignment.plan(planner), *products, *adding)


def _reference(call: _Call) -> None:
    ids, experts = call.ids, len(call.w1)
    block_size = block_size_for(ids.numel(), experts)
    blocks = *moe_align(ids, block_size, experts), block_size
    gate_up = moe_grouped_gemm(
        call.hidden, call.w1, *blocks, ids.shape[1], weight_scale=call.w1_scale
    )
    activated = moe_silu_and_mul(
        gate_up, call.weights.flatten().contiguous(), use_interleaved=False
    )
    down = moe_grouped_gemm(activated, call.w2, *blocks, weight_scale=call.w2_scale)
    sum_reference(down.view(*ids.shape, call.w2.shape[1]), call.out, call.residual, call.scale)


_fused_moe = declare(
    fused_moe,
    {
        "hidden_states": Spec(FLOATS, "tokens hidden"),
        "w1": Spec((*FLOATS, FP8), "experts gate_up hidden"),
        "w2": Spec((*FLOATS, FP8), "experts hidden intermediate"),
        "w1_scale": SCALES,
        "w2_scale": SCALES,
        "topk_weights": Spec(FLOATS, "tokens top_k"),
        "topk_ids": Spec(INDICES, "tokens top_k"),
        "out": Spec("hidden_states", "tokens hidden", written=True),
        "residual": Spec("hidden_states", "tokens hidden"),
    },
    arguments=_Call,
    check=_check,
    plan=_plan,
    reference=_reference,
)

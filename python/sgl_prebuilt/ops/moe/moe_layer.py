"""The experts of an MoE layer as one op: several launches from one plan."""

import torch
from torch import Tensor

from sgl_prebuilt.ops.common.fp8_scales import FP8, SCALES, check_weight, find_scales
from sgl_prebuilt.ops.common.rows import empty_like
from sgl_prebuilt.ops.moe.grouped_product import GroupedProduct
from sgl_prebuilt.ops.moe.hopper_moe_gemm import TALL_BLOCK, plan_hopper_gemm, suits_tall_blocks
from sgl_prebuilt.ops.moe.moe_alignment import MAX_EXPERTS, Alignment, moe_align, slots_needed
from sgl_prebuilt.ops.moe.moe_gemm import moe_grouped_gemm, plan_gemm
from sgl_prebuilt.ops.moe.moe_reduce import moe_sum, plan_sum
from sgl_prebuilt.ops.norm.activation import moe_silu_and_mul, plan_activation
from sgl_prebuilt.runtime.contract import FLOATS, INDICES, Spec
from sgl_prebuilt.runtime.op import declare
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import Layout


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
) -> Tensor:
    """For each token, the weighted sum over its experts of `w2 @ (silu(gate) * up)`.

    `w1` is `[experts, 2 * intermediate, hidden]`, gates first, and `w2` is
    `[experts, hidden, intermediate]`. A pair whose id is not an expert adds nothing. FP8 weights
    need their scales, which have for each expert what `fused_linear` takes. `fp8_inputs` lets it
    round the products' inputs to FP8 too, where that is faster.

    Intermediate results are rounded to the input's type, and take up to `tokens * top_k * (3 *
    intermediate + hidden)` elements of scratch memory. Hopper's kernel is used for 16-bit weights
    above 64 pairs for each expert. There are no floating-point atomics, so the result is
    repeatable.
    """
    if out is None:
        out = empty_like(hidden_states)
    _fused_moe(hidden_states, w1, w2, topk_weights, topk_ids, out, w1_scale, w2_scale, fp8_inputs)
    return out


def block_size_for(pairs: int, experts: int) -> int:
    """Large enough that an average expert fits one block, but not so large that most is padding."""
    return 16 if pairs <= 12 * experts else 64 if pairs <= 64 * experts else 128


def _check(
    hidden: Layout,
    w1: Layout,
    w2: Layout,
    _weights: Layout,
    ids: Layout,
    _out: Layout,
    w1_scale: Layout | None,
    w2_scale: Layout | None,
    _fp8_inputs: bool,
) -> None:
    for name, matrices, own in (("w1", w1, w1_scale), ("w2", w2, w2_scale)):
        check_weight(name, matrices, hidden)
        find_scales(f"{name}_scale", own, matrices)
    experts, _, intermediate = w2.shape
    if not 0 < experts <= MAX_EXPERTS:
        raise ValueError(f"w1 must have from 1 to {MAX_EXPERTS} experts, got {experts}")
    if intermediate == 0 or w1.shape[1] != 2 * intermediate:
        raise ValueError(
            f"w1 must have a gate and an up row for each of the {intermediate} columns of w2, "
            f"got {w1.shape[1]} rows"
        )
    if ids.shape[1] == 0:
        raise ValueError(
            f"topk_ids must have at least one expert for each token, got {list(ids.shape)}"
        )


def _plan(
    planner: Planner,
    hidden: Layout,
    w1: Layout,
    w2: Layout,
    weights: Layout,
    ids: Layout,
    out: Layout,
    w1_scale: Layout | None,
    w2_scale: Layout | None,
    fp8_inputs: bool,
) -> Plan:
    if 0 in out.shape:
        return ()
    (tokens, top_k), (experts, width, intermediate) = ids.shape, w2.shape
    pairs = tokens * top_k
    tall = w1_scale is None and suits_tall_blocks(planner, pairs / experts, hidden, w1, w2)
    block_size = TALL_BLOCK if tall else block_size_for(pairs, experts)
    slots = slots_needed(pairs, experts, block_size)
    sorted_ids, expert_ids, total = (
        planner.scratch(torch.int32, n) for n in (slots, slots // block_size, 1)
    )
    activated, down = (planner.scratch(out.dtype, pairs, n) for n in (intermediate, width))
    by_token = down._replace(shape=(tokens, top_k, width), strides=(top_k * width, width, 1))
    alignment = Alignment(ids, block_size, experts, sorted_ids, expert_ids, total)
    alignment.check()
    blocks = sorted_ids, expert_ids, total, block_size
    first = GroupedProduct(hidden, w1, *blocks, top_k, activated, w1_scale)
    activate = plan_hopper_gemm(planner, first, weights)
    if activate is None:
        gate_up = planner.scratch(out.dtype, pairs, 2 * intermediate)
        activate = (
            *plan_gemm(planner, first._replace(out=gate_up), fp8_inputs),
            *plan_activation("halves", planner, gate_up, activated, weights),
        )
    return (
        *alignment.plan(planner),
        *activate,
        *plan_gemm(planner, GroupedProduct(activated, w2, *blocks, 1, down, w2_scale), fp8_inputs),
        *plan_sum(planner, by_token, out),
    )


def _reference(
    hidden: Tensor,
    w1: Tensor,
    w2: Tensor,
    weights: Tensor,
    ids: Tensor,
    out: Tensor,
    w1_scale: Tensor | None,
    w2_scale: Tensor | None,
    _fp8_inputs: bool,
) -> None:
    block_size = block_size_for(ids.numel(), len(w1))
    blocks = *moe_align(ids, block_size, len(w1)), block_size
    gate_up = moe_grouped_gemm(hidden, w1, *blocks, ids.shape[1], weight_scale=w1_scale)
    activated = moe_silu_and_mul(gate_up, weights.flatten().contiguous(), use_interleaved=False)
    down = moe_grouped_gemm(activated, w2, *blocks, weight_scale=w2_scale)
    moe_sum(down.view(*ids.shape, w2.shape[1]), out)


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
    },
    check=_check,
    plan=_plan,
    reference=_reference,
)

"""Chooses each token's experts and their weights."""

import math

import torch
from torch import Tensor

from sgl_prebuilt.ops.common.rows import ceil_div
from sgl_prebuilt.runtime.contract import FLOAT32, FLOATS, INT32, Spec
from sgl_prebuilt.runtime.op import declare
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout


def topk_softmax(
    topk_weights: Tensor,
    topk_ids: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    moe_softcapping: float = 0.0,
    correction_bias: Tensor | None = None,
) -> None:
    """Writes the largest of `softmax(tanh(x / cap) * cap + bias)`, best first, and their ids.

    The weights are fp32 and the ids int32, both `[tokens, top_k]`. The bias is fp32. Ties go to the
    lower id, and a NaN ranks last. All of this holds for `topk_sigmoid` too.
    """
    _topk_softmax(
        topk_weights, topk_ids, gating_output, renormalize, moe_softcapping, correction_bias
    )


def topk_sigmoid(
    topk_weights: Tensor,
    topk_ids: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    correction_bias: Tensor | None = None,
) -> None:
    """Chooses by `sigmoid(x) + bias`, best first, and writes the weights without the bias."""
    _topk_sigmoid(topk_weights, topk_ids, gating_output, renormalize, correction_bias)


def _check(weights: Layout, _ids: Layout, logits: Layout, *_: object) -> None:
    if weights.shape[1] > logits.shape[1]:
        raise ValueError(
            f"topk_weights asks for {weights.shape[1]} experts, "
            f"but gating_output has {logits.shape[1]}"
        )


def _plan(
    planner: Planner,
    weights: Layout,
    ids: Layout,
    logits: Layout,
    renormalize: bool,
    soft_cap: float | None,
    bias: Layout | None,
) -> Plan:
    """A `soft_cap` of None stands for the sigmoid."""
    if 0 in weights.shape:
        return ()
    tokens, experts = logits.shape
    scoring = "sigmoid" if soft_cap is None else "softmax"
    cached = planner.smallest("moe_routing", "kCached", ceil_div(experts, 32))  # for each lane
    variant = f"{TYPE_NAMES[logits.dtype]}_{scoring}_cached{cached}"
    kernel = planner.variant("moe_routing", variant)
    return (
        kernel.launch(
            (ceil_div(tokens, kernel.threads // 32),),
            weights=weights,
            ids=ids,
            logits=logits,
            bias=bias,
            tokens=tokens,
            weights_stride=weights.strides[0],
            ids_stride=ids.strides[0],
            logits_stride=logits.strides[0],
            experts=experts,
            top_k=weights.shape[1],
            renormalize=renormalize,
            soft_cap=soft_cap or 0.0,
        ),
    )


def _reference(
    weights: Tensor,
    ids: Tensor,
    logits: Tensor,
    renormalize: bool,
    soft_cap: float | None,
    bias: Tensor | None,
) -> None:
    values = logits.float()
    if soft_cap is None:
        values = values.sigmoid()
    elif soft_cap:
        values = (values / soft_cap).tanh() * soft_cap
    scores = (values if bias is None else values + bias).nan_to_num(-math.inf, math.inf, -math.inf)
    best = scores.sort(dim=1, descending=True, stable=True).indices[:, : ids.shape[1]]
    chosen = (values if soft_cap is None else scores.softmax(1)).gather(1, best)
    if renormalize:
        total = chosen.sum(1, keepdim=True)
        chosen = torch.where(total == 0, chosen, chosen / total)
    ids.copy_(best)
    weights.copy_(chosen)


_TENSORS = {
    "topk_weights": Spec(FLOAT32, "tokens top_k", written=True),
    "topk_ids": Spec(INT32, "tokens top_k", written=True),
    "gating_output": Spec(FLOATS, "tokens experts"),
    "correction_bias": Spec(FLOAT32, "experts"),
}
_topk_softmax = declare(topk_softmax, _TENSORS, check=_check, plan=_plan, reference=_reference)
_topk_sigmoid = declare(
    topk_sigmoid,
    _TENSORS,
    check=_check,
    plan=lambda planner, weights, ids, logits, renormalize, bias: _plan(
        planner, weights, ids, logits, renormalize, None, bias
    ),
    reference=lambda weights, ids, logits, renormalize, bias: _reference(
        weights, ids, logits, renormalize, None, bias
    ),
)

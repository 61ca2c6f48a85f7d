"""Keeps the top-k or top-p part of each row of probabilities, and scales it to sum to one."""

import numbers
from typing import Any

import torch
from torch import Tensor

from sgl_prebuilt.ops.rows import empty_like, has_rows
from sgl_prebuilt.ops.thresholds import check_vocabulary, to_masses, top_k_mask, top_p_mask
from sgl_prebuilt.runtime.contract import FLOAT32, FLOATS, INDICES, Spec
from sgl_prebuilt.runtime.device import Device, Plan
from sgl_prebuilt.runtime.op import declare
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout


def top_k_renorm_prob(probs: Tensor, top_k: Tensor | int) -> Tensor:
    """Keeps each row's `top_k` largest and their ties; below 1, all. The result is fp32."""
    out: Tensor = empty_like(probs, dtype=torch.float32)
    _top_k_renorm_prob(probs, _per_row(probs, top_k, numbers.Integral, torch.int64), out)
    return out


def top_p_renorm_prob(probs: Tensor, top_p: Tensor | float) -> Tensor:
    """Keeps the fewest largest that hold `top_p` of a row, and their ties. The result is fp32."""
    out: Tensor = empty_like(probs, dtype=torch.float32)
    _top_p_renorm_prob(probs, _per_row(probs, top_p, numbers.Real, torch.float32), out)
    return out


def _per_row(probs: Tensor, value: Any, kind: type, dtype: torch.dtype) -> Any:
    if not has_rows(probs):
        return probs
    is_number: bool = isinstance(value, (kind, torch.SymInt, torch.SymFloat))
    if not is_number:
        return value
    return probs.new_full(probs.shape[:1], min(max(value, -1), 2**31), dtype=dtype)


def _check(probs: Layout, *_: object) -> None:
    check_vocabulary("probs", probs.shape[1])


def _plan(device: Device, probs: Layout, limits: Layout, out: Layout) -> Plan:
    batch, vocabulary = probs.shape
    if not batch:
        return ()
    aligned = probs.alignment == out.alignment == 16 and vocabulary % 4 == 0
    shape = "vector" if aligned and probs.dtype is torch.float32 else "general"
    return (
        device.function("renorm", f"{TYPE_NAMES[probs.dtype]}_{shape}").launch(
            (batch,),
            *(out, probs, *((None, limits) if limits.dtype.is_floating_point else (limits, None))),
            *(limits.dtype is torch.int64, out.strides[0], probs.strides[0], vocabulary),
        ),
    )


def _reference(probs: Tensor, limits: Tensor, out: Tensor) -> None:
    for i, (row, limit) in enumerate(zip(probs.float(), limits.tolist(), strict=True)):
        row = torch.where(row > 0, row, 0)
        if limits.is_floating_point():
            row = row * top_p_mask(row, to_masses(row / row.max()), limit)
        else:
            row = row * top_k_mask(row, limit)
        out[i] = torch.where(row > 0, row / row.sum(), 0)


_PROBS, _OUT = Spec(FLOATS, "batch vocabulary"), Spec(FLOAT32, "batch vocabulary", written=True)
_top_k_renorm_prob, _top_p_renorm_prob = (
    declare(
        public,
        {"probs": _PROBS, **limit, "out": _OUT},
        check=_check,
        plan=_plan,
        reference=_reference,
    )
    for public, limit in (
        (top_k_renorm_prob, {"top_k": Spec(INDICES, "batch")}),
        (top_p_renorm_prob, {"top_p": Spec(FLOAT32, "batch")}),
    )
)

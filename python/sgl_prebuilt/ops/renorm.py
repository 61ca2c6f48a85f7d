"""Keeps the top-k or top-p part of each row of probabilities, and scales it to sum to one."""

import numbers
from typing import Any

import torch
from torch import Tensor

from sgl_prebuilt.ops.rows import empty_like
from sgl_prebuilt.ops.thresholds import check_vocabulary, to_masses, top_k_mask, top_p_mask
from sgl_prebuilt.runtime.contract import FLOAT32, FLOATS, INDICES, Spec
from sgl_prebuilt.runtime.device import Device, Plan
from sgl_prebuilt.runtime.op import declare
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout


def top_k_renorm_prob(probs: Tensor, top_k: Tensor | int) -> Tensor:
    """Keeps each row's `top_k` largest and their ties; below 1, all. The result is fp32."""
    out: Tensor = empty_like(probs, dtype=torch.float32)
    _top_k_renorm_prob(probs, *_tensor_or_number(top_k), out)
    return out


def top_p_renorm_prob(probs: Tensor, top_p: Tensor | float) -> Tensor:
    """Keeps the fewest largest that hold `top_p` of a row, and their ties. The result is fp32."""
    out: Tensor = empty_like(probs, dtype=torch.float32)
    _top_p_renorm_prob(probs, *_tensor_or_number(top_p), out)
    return out


def _tensor_or_number(value: Any) -> tuple[Any, Any]:
    return (
        (None, value)
        if isinstance(value, (numbers.Real, torch.SymInt, torch.SymFloat))
        else (value, 0)
    )


def _check(probs: Layout, *_: object) -> None:
    check_vocabulary("probs", probs.shape[1])


def _plan(device: Device, probs: Layout, limits: Layout | None, limit: float, out: Layout) -> Plan:
    """`limit` is an int for top-k and a float for top-p, also when `limits` overrides it."""
    batch, vocabulary = probs.shape
    if not batch:
        return ()
    aligned = probs.alignment == out.alignment == 16 and vocabulary % 4 == 0
    shape = "vector" if aligned and probs.dtype is torch.float32 else "general"
    by_count = isinstance(limit, int)
    return (
        device.function("renorm", f"{TYPE_NAMES[probs.dtype]}_{shape}").launch(
            (batch,),
            *(out, probs, limits, limits is not None and limits.dtype is torch.int64, by_count),
            *((limit, 1.0) if by_count else (0, limit)),
            *(out.strides[0], probs.strides[0], vocabulary),
        ),
    )


def _reference(probs: Tensor, limits: Tensor | None, limit: float, out: Tensor) -> None:
    for i, row in enumerate(probs.float()):
        row, own = torch.where(row > 0, row, 0), limit if limits is None else limits[i].item()
        if isinstance(limit, int):
            row = row * top_k_mask(row, int(own))
        else:
            row = row * top_p_mask(row, to_masses(row / row.max()), own)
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

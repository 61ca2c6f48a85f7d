"""RMSNorm and Gemma's form of it, alone or fused with a residual addition."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from sgl_prebuilt.ops.common.rows import ceil_div, empty_like, paired_rows
from sgl_prebuilt.runtime.contract import FLOATS, Spec
from sgl_prebuilt.runtime.op import declare
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout


def rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    """`input / sqrt(mean(input ** 2) + eps) * weight` over the last dimension."""
    if out is None:
        out = empty_like(input)
    _rmsnorm(input, weight, eps, out, enable_pdl)
    return out


def gemma_rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    """`rmsnorm`, scaling by `1 + weight`."""
    if out is None:
        out = empty_like(input)
    _gemma_rmsnorm(input, weight, eps, out, enable_pdl)
    return out


def fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """In place: leaves `input + residual` in `residual`, and its `rmsnorm` in `input`."""
    _fused_add_rmsnorm(input, residual, weight, eps, enable_pdl)


def gemma_fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """`fused_add_rmsnorm`, scaling by `1 + weight`."""
    _gemma_fused_add_rmsnorm(input, residual, weight, eps, enable_pdl)


def plan_norm(
    form: str,
    weight_offset: float,
    planner: Planner,
    input: Layout,
    weight: Layout,
    eps: float,
    other: Layout,
    enable_pdl: bool | None,
    starts_next: bool = False,
) -> Plan:
    """With `starts_next`, the next kernel may start while those before this one still run."""
    if 0 in input.shape:
        return ()
    width = input.shape[-1]
    vectors, ragged = divmod(width * input.dtype.itemsize, 16)
    if ragged or input.alignment + other.alignment + weight.alignment < 3 * 16:
        shape = "general"
    else:
        # The fewest lanes that hold the row in their registers.
        (cached,) = planner.shipped("rmsnorm", "kCached")
        shape = f"lanes{planner.smallest('rmsnorm', 'kLanes', ceil_div(vectors, cached))}"
    kernel = planner.variant("rmsnorm", f"{TYPE_NAMES[input.dtype]}_{form}_{shape}")
    rows, inner_rows, input_outer, input_inner, other_outer, other_inner = paired_rows(input, other)
    grid = (ceil_div(rows, kernel.threads // kernel.constants["kLanes"]),)
    return (
        kernel.launch(
            grid,
            input=input,
            other=other,
            weight=weight,
            rows=rows,
            inner_rows=inner_rows,
            input_outer=input_outer,
            input_inner=input_inner,
            other_outer=other_outer,
            other_inner=other_inner,
            width=width,
            eps=eps,
            weight_offset=weight_offset,
            starts_next=starts_next,
            pdl=enable_pdl,
        ),
    )


def normalise(values: Tensor, weight: Tensor, weight_offset: float, eps: float) -> Tensor:
    scale = torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)
    return values * scale * (weight.float() + weight_offset)


def _declare_plain(public: Callable[..., Tensor], weight_offset: float) -> Callable[..., None]:
    def reference(input: Tensor, weight: Tensor, eps: float, out: Tensor, _: object) -> None:
        out.copy_(normalise(input.float(), weight, weight_offset, eps))

    tensors = {
        "input": Spec(FLOATS, "... hidden"),
        "weight": Spec("input", "hidden"),
        "out": Spec("input", "... hidden", written=True),
    }
    return declare(
        public, tensors, plan=partial(plan_norm, "plain", weight_offset), reference=reference
    )


def _declare_fused(public: Callable[..., None], weight_offset: float) -> Callable[..., None]:
    def plan(
        planner: Planner,
        input: Layout,
        residual: Layout,
        weight: Layout,
        eps: float,
        pdl: bool | None,
    ) -> Plan:
        return plan_norm("residual", weight_offset, planner, input, weight, eps, residual, pdl)

    def reference(input: Tensor, residual: Tensor, weight: Tensor, eps: float, _: object) -> None:
        total = input.float() + residual.float()
        residual.copy_(total)
        input.copy_(normalise(total, weight, weight_offset, eps))

    tensors = {
        "input": Spec(FLOATS, "... hidden", written=True),
        "residual": Spec("input", "... hidden", written=True),
        "weight": Spec("input", "hidden"),
    }
    return declare(public, tensors, plan=plan, reference=reference)


_rmsnorm = _declare_plain(rmsnorm, 0.0)
_gemma_rmsnorm = _declare_plain(gemma_rmsnorm, 1.0)
_fused_add_rmsnorm = _declare_fused(fused_add_rmsnorm, 0.0)
_gemma_fused_add_rmsnorm = _declare_fused(gemma_fused_add_rmsnorm, 1.0)

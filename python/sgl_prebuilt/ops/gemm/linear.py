"""A matrix product for a few tokens, with the ops on either side of it fused in."""

import torch
from torch import Tensor
from torch.nn import functional

from sgl_prebuilt.ops.common.fp8_scales import FP8, SCALES, check_weight, dequantise, find_scales
from sgl_prebuilt.ops.common.rows import blocks_in_y_and_z, ceil_div, empty_beside, has_rows
from sgl_prebuilt.ops.gemm.hopper_linear import KERNEL as HOPPER_KERNEL, plan_hopper_linear
from sgl_prebuilt.ops.norm.norm import normalise, plan_norm
from sgl_prebuilt.runtime.contract import FLOATS, Spec
from sgl_prebuilt.runtime.device import installed_device
from sgl_prebuilt.runtime.op import declare
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout

_PORTABLE_TOKENS = 8
#: Up to this many tokens, widening FP8 weights takes less time than a launch to round the input.
_MOST_WIDENED = 8
_MAX_SIZE = 2**30  # leaves room in the kernel's 32-bit arithmetic


def fused_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    gated: bool = False,
    residual: Tensor | None = None,
    scale: float = 1.0,
    constant_weight: bool = False,
    out: Tensor | None = None,
    *,
    weight_scale: Tensor | None = None,
    fp8_inputs: bool = False,
) -> Tensor:
    """`residual + scale * silu_and_mul(rmsnorm(input) @ weight.T + bias)`, each part optional.

    `out` may be `residual`, but not `input`. The weights are read once for every 8 tokens, or on
    Hopper every 64. `constant_weight` promises that no kernel still in the stream writes `weight`
    or `weight_scale`, which lets them be read while those kernels run.

    An FP8 `weight` needs `weight_scale`: one scale, one for each row, or one for each 128 x 128
    block. `fp8_inputs` lets it round an input of over 8 tokens to FP8 too, where that is faster.

    For a `[rows, width]` weight, those scales have the shapes `[]`, `[1]` or `[1, 1]`; `[rows]` or
    `[rows, 1]`; and `[rows / 128, width / 128]`, rounded up. Without `fp8_inputs`, Hopper reads FP8
    weights once for every 32 tokens.

    The normalised input is rounded before the product. The norm is a launch of its own except in
    bf16. If it is gated and has scales by block, Hopper's kernel needs a multiple of 16 outputs. It
    takes `out`, `bias` and `residual` at any alignment.
    """
    if out is None:
        sized = has_rows(input) and has_rows(weight)
        shape = (input.shape[0], weight.shape[0] // (2 if gated else 1)) if sized else (0, 0)
        out = empty_beside(input, shape)
    _fused_linear(
        *(input, weight, bias, norm_weight, eps, gated, residual, scale, constant_weight),
        *(out, weight_scale, fp8_inputs),
    )
    return out


def tokens_per_pass(weight: Tensor) -> int:
    """For how many tokens `fused_linear` reads a contiguous 16-bit or FP8 weight only once."""
    if not weight.is_cuda or weight.shape[1] * weight.itemsize % 16:
        return _PORTABLE_TOKENS
    sizes = installed_device(weight.device.index).shipped(HOPPER_KERNEL, "kTokens")
    return max(sizes, default=_PORTABLE_TOKENS)


def _check(
    input: Layout,
    weight: Layout,
    _bias: Layout | None,
    _gains: Layout | None,
    _eps: float,
    gated: bool,
    _residual: Layout | None,
    _scale: float,
    _constant: bool,
    out: Layout,
    weight_scale: Layout | None,
    _fp8_inputs: bool,
) -> None:
    check_weight("weight", weight, input)
    find_scales("weight_scale", weight_scale, weight)
    rows, width = weight.shape
    if rows > _MAX_SIZE or not 0 < width <= _MAX_SIZE:
        raise ValueError(
            f"weight must have from 1 to {_MAX_SIZE} columns and at most that many rows, "
            f"got {[rows, width]}"
        )
    if rows != out.shape[1] * (2 if gated else 1):
        each = "a gate and an up row" if gated else "a row"
        raise ValueError(
            f"weight must have {each} for each of the {out.shape[1]} columns of out, got {rows}"
        )


def _plan(
    planner: Planner,
    input: Layout,
    weight: Layout,
    bias: Layout | None,
    gains: Layout | None,
    eps: float,
    gated: bool,
    residual: Layout | None,
    scale: float,
    constant_weight: bool,
    out: Layout,
    weight_scale: Layout | None,
    fp8_inputs: bool,
) -> Plan:
    if 0 in out.shape:
        return ()
    (tokens, width), outputs = input.shape, out.shape[1]
    aligned = input.alignment == weight.alignment == 16 and width % 8 == 0
    shape = "vector" if aligned and input.dtype.itemsize == 2 else "general"
    before: Plan = ()
    if gains and shape == "vector" and input.dtype is torch.bfloat16 and gains.alignment == 16:
        shape = "norm"
    elif gains:
        normed = planner.scratch(input.dtype, tokens, width)
        before = plan_norm("plain", 0.0, planner, input, gains, eps, normed, None)
        input, gains = normed, None
    fused = bias, gains, eps, gated, residual, scale, constant_weight
    scales = find_scales("weight_scale", weight_scale, weight)
    fp8_inputs = fp8_inputs and weight_scale is not None and tokens > _MOST_WIDENED
    if plan := plan_hopper_linear(planner, input, weight, *fused, out, scales, fp8_inputs):
        return (*before, *plan)
    types = TYPE_NAMES[input.dtype] + ("_fp8" if weight_scale else "")
    kernel = planner.variant("linear", f"{types}_{shape}")
    token_blocks = blocks_in_y_and_z(tokens, kernel.constants["kTokens"], "rows of input")
    product = kernel.launch(
        (ceil_div(weight.shape[0], kernel.constants["kRows"]), *token_blocks),
        out=out,
        input=input,
        weight=weight,
        bias=bias,
        gains=gains,
        residual=residual,
        out_stride=out.strides[0],
        input_stride=input.strides[0],
        weight_stride=weight.strides[0],
        residual_stride=(residual or out).strides[0],
        tokens=tokens,
        outputs=outputs,
        width=width,
        gated=gated,
        constant_weight=constant_weight,
        eps=eps,
        scale=scale,
        **scales.launch_arguments("weight"),
    )
    return (*before, product)


def _reference(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gains: Tensor | None,
    eps: float,
    gated: bool,
    residual: Tensor | None,
    scale: float,
    _constant: bool,
    out: Tensor,
    weight_scale: Tensor | None,
    _fp8_inputs: bool,
) -> None:
    x = (
        input.float()
        if gains is None
        else normalise(input.float(), gains, 0.0, eps).to(input.dtype)
    )
    weight = dequantise(weight, weight_scale)
    y = functional.linear(x.float(), weight, None if bias is None else bias.float())
    if gated:
        gate, up = y.tensor_split(2, dim=1)
        y = functional.silu(gate) * up
    out.copy_(scale * y if residual is None else residual.float() + scale * y)


_fused_linear = declare(
    fused_linear,
    {
        "input": Spec(FLOATS, "tokens width"),
        "weight": Spec((*FLOATS, FP8), "rows width"),
        "weight_scale": SCALES,
        "bias": Spec("input", "rows"),
        "norm_weight": Spec("input", "width"),
        "out": Spec("input", "tokens outputs", written=True),
        "residual": Spec("input", "tokens outputs"),
    },
    check=_check,
    plan=_plan,
    reference=_reference,
)

"""FP8 quantisation with a scale for each group of adjacent columns."""

import torch
from torch import Tensor
from torch.nn import functional

from sgl_prebuilt.ops.common.fp8_scales import BLOCK, FP8
from sgl_prebuilt.ops.common.rows import blocks_in_y_and_z, ceil_div
from sgl_prebuilt.runtime.contract import FLOAT32, FLOATS, INT32, Spec
from sgl_prebuilt.runtime.op import declare
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout

LARGEST_FP8 = torch.finfo(FP8).max
#: `group_size`, `eps`, `fp8_min` and `fp8_max` for the inputs of a product.
FOR_PRODUCTS = BLOCK, 1e-10, -LARGEST_FP8, LARGEST_FP8
_MAX_WIDTH = 2**30  # leaves room in the kernel's 32-bit arithmetic


def sgl_per_token_group_quant_8bit(
    input: Tensor,
    output_q: Tensor,
    output_s: Tensor,
    group_size: int,
    eps: float,
    fp8_min: float,
    fp8_max: float,
    scale_ue8m0: bool = False,
    fuse_silu_and_mul: bool = False,
    masked_m: Tensor | None = None,
    enable_v2: bool | None = None,
) -> None:
    """Writes `max(abs(group), eps) / fp8_max` to `output_s`, and the group divided by that scale,
    as FP8 e4m3, to `output_q`.

    `scale_ue8m0` rounds each scale up to a power of two. `fuse_silu_and_mul` quantises
    `silu_and_mul(input)`. `masked_m` is not supported, and `enable_v2` changes nothing.

    `input` is `[tokens, hidden]` and `output_s` `[tokens, groups]`. The last group may be short.
    """
    _quantise(
        *(input, output_q, output_s, group_size, eps, fp8_min, fp8_max),
        *(scale_ue8m0, fuse_silu_and_mul, masked_m, enable_v2),
    )


def _check(
    input: Layout,
    quantised: Layout,
    scales: Layout,
    group_size: int,
    eps: float,
    lowest: float,
    highest: float,
    _power_of_two: bool,
    gated: bool,
    masked_m: Layout | None,
    _v2: bool | None,
) -> None:
    width = quantised.shape[1]
    if masked_m is not None:
        raise ValueError("masked_m is not supported")
    if not 0 < width <= _MAX_WIDTH or input.shape[1] != width * (2 if gated else 1):
        raise ValueError(
            f"output_q must have from 1 to {_MAX_WIDTH} columns, and input "
            f"{'twice ' if gated else ''}as many; got {width} and {input.shape[1]}"
        )
    if not 0 < group_size <= _MAX_WIDTH:
        raise ValueError(f"group_size must be from 1 to {_MAX_WIDTH}, got {group_size}")
    if scales.shape[1] != (groups := ceil_div(width, group_size)):
        raise ValueError(f"output_s must have {groups} columns, got {scales.shape[1]}")
    if not (-LARGEST_FP8 <= lowest <= 0 < highest <= LARGEST_FP8 and 0 <= eps < 1e30):
        raise ValueError(
            f"fp8_min and fp8_max must enclose 0, within FP8's range of ±{LARGEST_FP8:.0f}, and "
            f"eps must not be negative; got {lowest}, {highest} and {eps}"
        )


def _plan(
    planner: Planner,
    input: Layout,
    quantised: Layout,
    scales: Layout,
    group_size: int,
    eps: float,
    lowest: float,
    highest: float,
    power_of_two: bool,
    gated: bool,
    *_: object,
) -> Plan:
    tokens, width = quantised.shape
    if not tokens:
        return ()
    aligned = input.alignment == 16 and quantised.alignment >= 8 and not (width | group_size) % 8
    kernel = planner.variant(
        "quant_groups", f"{TYPE_NAMES[input.dtype]}_{'vector' if aligned else 'general'}"
    )
    lane_bits = min((group_size // kernel.constants["kVec"] - 1).bit_length(), 5)
    return (
        kernel.launch(
            (tokens, *blocks_in_y_and_z(scales.shape[1], kernel.threads >> lane_bits, "groups")),
            out=quantised,
            scales=scales,
            input=input,
            out_stride=quantised.strides[0],
            scale_row_stride=scales.strides[0],
            scale_group_stride=scales.strides[1],
            input_stride=input.strides[0],
            width=width,
            group_size=group_size,
            lane_bits=lane_bits,
            gated=gated,
            power_of_two=power_of_two,
            eps=eps,
            lowest=lowest,
            highest=highest,
        ),
    )


def plan_groups_of_128(planner: Planner, input: Layout) -> tuple[Plan, Layout, Layout]:
    """Also returns the values and the scales, which are in scratch memory."""
    tokens, width = input.shape
    quantised = planner.scratch(FP8, tokens, width)
    scales = planner.scratch(torch.float32, tokens, ceil_div(width, BLOCK))
    return _plan(planner, input, quantised, scales, *FOR_PRODUCTS, False, False), quantised, scales


def _reference(
    input: Tensor,
    quantised: Tensor,
    scales: Tensor,
    group_size: int,
    eps: float,
    lowest: float,
    highest: float,
    power_of_two: bool,
    gated: bool,
    *_: object,
) -> None:
    x, width = input.float(), quantised.shape[1]
    if gated:
        x = functional.silu(x[:, :width]) * x[:, width:]
    group_size = min(group_size, width)
    groups = functional.pad(x, (0, -width % group_size)).unflatten(1, (scales.shape[1], group_size))
    scale = groups.abs().nan_to_num(0, torch.inf).amax(2, keepdim=True).clamp(min=eps) / highest
    if power_of_two:
        scale = scale.double().log2().ceil().exp2().float()
    inverse = scale.reciprocal().clamp(max=torch.finfo(torch.float32).max)
    quantised.copy_((groups * inverse).clamp(lowest, highest).flatten(1)[:, :width])
    scales.copy_(scale[..., 0])


_quantise = declare(
    sgl_per_token_group_quant_8bit,
    {
        "input": Spec(FLOATS, "tokens columns"),
        "output_q": Spec((FP8,), "tokens hidden", written=True),
        "output_s": Spec(FLOAT32, "tokens groups", written=True, strided=True),
        "masked_m": Spec(INT32, "*"),
    },
    check=_check,
    plan=_plan,
    reference=_reference,
)

"""A matrix product with the ops on either side of it fused in."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sgl_prebuilt.ops.common.fp8_scales import FP8, SCALES, check_weight, dequantise, find_scales
from sgl_prebuilt.ops.common.rows import blocks_in_y_and_z, ceil_div, empty_beside, has_rows
from sgl_prebuilt.ops.gemm.dense_product import DenseProduct
from sgl_prebuilt.ops.gemm.fp8_inputs import plan_rounding
from sgl_prebuilt.ops.gemm.hopper_linear import MOST_TOKENS, has_hopper_linear, suits_hopper_linear
from sgl_prebuilt.ops.gemm.hopper_products import plan_on_hopper, with_separate_norm
from sgl_prebuilt.ops.norm.norm import normalise
from sgl_prebuilt.runtime.contract import FLOATS, Spec
from sgl_prebuilt.runtime.device import installed_device
from sgl_prebuilt.runtime.op import Operand, declare
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES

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
    gelu: bool = False,
) -> Tensor:
    """`residual + scale * silu_and_mul(rmsnorm(input) @ weight.T + bias)`, each part optional.

    `out` may be `residual`, but not `input`. Hopper has kernels for any number of tokens. Other
    GPUs read the weights once for every 8 tokens. `constant_weight` promises that no kernel still
    in the stream writes `weight` or `weight_scale`, so they can be read while those kernels run.

    With `gelu`, a `gated` product uses `gelu_tanh_and_mul` instead.

    An FP8 `weight` needs `weight_scale`: one scale, one for each row, or one for each 128 x 128
    block. `fp8_inputs` lets it round an input of over 8 tokens to FP8 too, where that is faster.

    For a `[rows, width]` weight, those scales have the shapes `[]`, `[1]` or `[1, 1]`; `[rows]` or
    `[rows, 1]`; and `[rows / 128, width / 128]`, rounded up. Without `fp8_inputs`, Hopper reads FP8
    weights once for every 32 tokens.

    The normalised input is rounded before the product. The norm is a launch of its own except in
    bf16 with a few tokens. If it is gated and has scales by block, Hopper's kernels need a multiple
    of 16 outputs. If the rows of `out` or `residual` are not aligned to 16 bytes, Hopper reads the
    weights once for every 64 tokens.
    """
    if out is None:
        sized = has_rows(input) and has_rows(weight)
        shape = (input.shape[0], weight.shape[0] // (2 if gated else 1)) if sized else (0, 0)
        out = empty_beside(input, shape)
    _fused_linear(
        *(input, weight, bias, norm_weight, eps, gated, residual, scale, constant_weight),
        *(out, weight_scale, fp8_inputs, gelu),
    )
    return out


def tokens_per_pass(weight: Tensor) -> int:
    """For how many tokens `fused_linear` needs only one launch and one pass over such a weight."""
    if not weight.is_cuda or weight.shape[1] * weight.itemsize % 16:
        return _PORTABLE_TOKENS
    has_kernel = has_hopper_linear(installed_device(weight.device.index))
    return MOST_TOKENS if has_kernel else _PORTABLE_TOKENS


def has_tiles(weight: Tensor) -> bool:
    """Whether Hopper's kernel for many tokens takes such a weight, gated or not."""
    return tokens_per_pass(weight) == MOST_TOKENS and len(weight) % 32 == 0


class _Call(NamedTuple):
    input: Operand
    weight: Operand
    bias: Operand | None
    gains: Operand | None
    eps: float
    gated: bool
    residual: Operand | None
    scale: float
    constant_weight: bool
    out: Operand
    weight_scale: Operand | None
    fp8_inputs: bool
    gelu: bool


def _check(call: _Call) -> None:
    check_weight("weight", call.weight, call.input)
    find_scales("weight_scale", call.weight_scale, call.weight)
    (rows, width), outputs = call.weight.shape, call.out.shape[1]
    if rows > _MAX_SIZE or not 0 < width <= _MAX_SIZE:
        raise ValueError(
            f"weight must have from 1 to {_MAX_SIZE} columns and at most that many rows, "
            f"got {[rows, width]}"
        )
    check_gate(rows, outputs, call.gated, call.gelu)


def check_gate(rows: int, outputs: int, gated: bool, gelu: bool) -> None:
    if gelu and not gated:
        raise ValueError("gelu chooses the activation of a gate, so it needs gated=True")
    if rows != outputs * (2 if gated else 1):
        each = "a gate and an up row" if gated else "a row"
        raise ValueError(
            f"weight must have {each} for each of the {outputs} columns of out, got {rows}"
        )


def _plan(planner: Planner, call: _Call) -> Plan:
    if 0 in call.out.shape:
        return ()
    product = DenseProduct(
        *(call.input, call.weight, call.out, call.bias),
        find_scales("weight_scale", call.weight_scale, call.weight),
        gains=call.gains,
        eps=call.eps,
        gated=call.gated,
        gelu=call.gelu,
        residual=call.residual,
        scale=call.scale,
        constant_weight=call.constant_weight,
    )
    return plan_product(planner, product, call.fp8_inputs and call.weight_scale is not None)


def plan_product(planner: Planner, product: DenseProduct, fp8_inputs: bool = False) -> Plan:
    (tokens, width), dtype, gains = product.input.shape, product.input.dtype, product.gains
    aligned = product.input.alignment == product.weight.alignment == 16 and width % 8 == 0
    shape = "vector" if aligned and dtype.itemsize == 2 else "general"
    before: Plan = ()
    if gains and shape == "vector" and dtype is torch.bfloat16 and gains.alignment == 16:
        shape = "norm"
    else:
        before, product = with_separate_norm(planner, product)
    if fp8_inputs and tokens > _MOST_WIDENED and suits_hopper_linear(planner, product):
        rounding, input, scales = plan_rounding(planner, product.input, product.gains, product.eps)
        before += rounding
        product = product._replace(input=input, input_scales=scales, gains=None)
    return before + (plan_on_hopper(planner, product) or _plan_portable(planner, product, shape))


def _plan_portable(planner: Planner, product: DenseProduct, shape: str) -> Plan:
    weight = product.weight
    types = TYPE_NAMES[product.out.dtype] + "_fp8" * (weight.dtype is FP8)
    kernel = planner.variant("linear", f"{types}_{shape}")
    tokens = product.out.shape[0]
    token_blocks = blocks_in_y_and_z(tokens, kernel.constants["kTokens"], "rows of input")
    return (
        kernel.launch(
            (ceil_div(weight.shape[0], kernel.constants["kRows"]), *token_blocks),
            weight=weight,
            weight_stride=weight.strides[0],
            **product.linear_arguments(),
        ),
    )


def _reference(call: _Call) -> None:
    x = call.input.float()
    if call.gains is not None:
        x = normalise(x, call.gains, 0.0, call.eps).to(call.input.dtype).float()
    weight = dequantise(call.weight, call.weight_scale)
    y = functional.linear(x, weight, None if call.bias is None else call.bias.float())
    if call.gated:
        gate, up = y.tensor_split(2, dim=1)
        y = (functional.gelu(gate, approximate="tanh") if call.gelu else functional.silu(gate)) * up
    y *= call.scale
    call.out.copy_(y if call.residual is None else call.residual.float() + y)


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
    arguments=_Call,
    check=_check,
    plan=_plan,
    reference=_reference,
)

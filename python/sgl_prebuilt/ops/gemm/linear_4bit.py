"""`fused_linear` for weights of four bits."""

from typing import NamedTuple

from torch import Tensor

from sgl_prebuilt.ops.common.fp8_scales import Scales
from sgl_prebuilt.ops.common.packed_weights import PackedWeight, check_packed, packed_specs
from sgl_prebuilt.ops.common.rows import empty_beside, has_rows
from sgl_prebuilt.ops.gemm.dense_product import DenseProduct
from sgl_prebuilt.ops.gemm.linear import check_gate, fused_linear
from sgl_prebuilt.ops.gemm.packed_products import plan_packed
from sgl_prebuilt.runtime.contract import FLOATS, Spec
from sgl_prebuilt.runtime.op import Operand, declare
from sgl_prebuilt.runtime.planner import Plan, Planner


def fused_linear_4bit(
    input: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    weight_zeros: Tensor | None,
    width: int,
    group_size: int,
    is_mxfp4: bool,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    gated: bool = False,
    residual: Tensor | None = None,
    scale: float = 1.0,
    constant_weight: bool = False,
    out: Tensor | None = None,
    *,
    gelu: bool = False,
) -> Tensor:
    """`fused_linear` with a PackedWeight, as in `fused_linear_4bit(x, *weight, gated=True)`.

    The products are added in fp32. A weight may first be rounded to the input's type.

    On Hopper, a call with over 1,024 tokens first unpacks the weights into scratch memory, and then
    runs `fused_linear`'s kernel. So does any call in fp32, or whose input's rows are not aligned to
    16 bytes. Other GPUs read the weights once for every 16 tokens.
    """
    if out is None:
        sized = has_rows(input) and has_rows(weight)
        shape = (input.shape[0], weight.shape[0] // (2 if gated else 1)) if sized else (0, 0)
        out = empty_beside(input, shape)
    _fused_linear_4bit(
        *(input, weight, weight_scales, weight_zeros, width, group_size, is_mxfp4),
        *(bias, norm_weight, eps, gated, residual, scale, constant_weight, out, gelu),
    )
    return out


class _Call(NamedTuple):
    input: Operand
    values: Operand
    scales: Operand
    zeros: Operand | None
    width: int
    group_size: int
    is_mxfp4: bool
    bias: Operand | None
    gains: Operand | None
    eps: float
    gated: bool
    residual: Operand | None
    scale: float
    constant_weight: bool
    out: Operand
    gelu: bool

    @property
    def weight(self) -> PackedWeight:
        return PackedWeight(*self[1:7])


def _check(call: _Call) -> None:
    check_packed("weight", call.weight, call.input.shape[1])
    check_gate(call.values.shape[0], call.out.shape[1], call.gated, call.gelu)


def _plan(planner: Planner, call: _Call) -> Plan:
    if 0 in call.out.shape:
        return ()
    product = DenseProduct(
        *(call.input, call.values, call.out, call.bias, Scales()),
        gains=call.gains,
        eps=call.eps,
        gated=call.gated,
        gelu=call.gelu,
        residual=call.residual,
        scale=call.scale,
        constant_weight=call.constant_weight,
        packed=call.weight,
    )
    return plan_packed(planner, product, call.weight)


def _reference(call: _Call) -> None:
    weight = call.weight.dequantise()
    fused = call.bias, call.gains, call.eps, call.gated, call.residual, call.scale
    fused_linear(call.input, weight, *fused, out=call.out, gelu=call.gelu)


_fused_linear_4bit = declare(
    fused_linear_4bit,
    {
        "input": Spec(FLOATS, "tokens width"),
        **packed_specs("weight", "input", "rows"),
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

"""Adds up each token's expert outputs."""

from torch import Tensor

from sgl_prebuilt.ops.common.rows import blocks_in_y_and_z, fits_vectors
from sgl_prebuilt.runtime.contract import FLOATS, Spec
from sgl_prebuilt.runtime.op import declare
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout


def moe_sum(input_tensor: Tensor, output_tensor: Tensor) -> None:
    """Sums `[tokens, top_k, hidden]` into `[tokens, hidden]`."""
    _moe_sum(input_tensor, output_tensor)


def plan_sum(
    planner: Planner, input: Layout, out: Layout, residual: Layout | None = None, scale: float = 1.0
) -> Plan:
    if 0 in out.shape:
        return ()
    tokens, top_k, width = input.shape
    aligned = fits_vectors(width, out, input, residual or out)
    kernel = planner.variant(
        "moe_sum", f"{TYPE_NAMES[out.dtype]}_{'vector' if aligned else 'general'}"
    )
    grid = tokens, *blocks_in_y_and_z(width, kernel.threads * kernel.constants["kVec"], "columns")
    return (
        kernel.launch(
            grid,
            out=out,
            input=input,
            residual=residual,
            out_stride=out.strides[0],
            residual_stride=(residual or out).strides[0],
            token_stride=input.strides[0],
            slot_stride=input.strides[1],
            top_k=top_k,
            width=width,
            scale=scale,
        ),
    )


def sum_reference(
    input: Tensor, out: Tensor, residual: Tensor | None = None, scale: float = 1.0
) -> None:
    sums = scale * input.float().sum(1)
    out.copy_(sums if residual is None else residual + sums)


_moe_sum = declare(
    moe_sum,
    {
        "input_tensor": Spec(FLOATS, "tokens top_k hidden"),
        "output_tensor": Spec("input_tensor", "tokens hidden", written=True),
    },
    plan=plan_sum,
    reference=sum_reference,
)

"""Chooses between Hopper's two kernels for a dense product."""

from sgl_prebuilt.ops.gemm.dense_product import DenseProduct
from sgl_prebuilt.ops.gemm.hopper_gemm import plan_hopper_gemm, suits_hopper_gemm
from sgl_prebuilt.ops.gemm.hopper_linear import plan_hopper_linear, suits_hopper_linear
from sgl_prebuilt.ops.norm.norm import plan_norm
from sgl_prebuilt.runtime.planner import Plan, Planner

_FEW_TOKENS = 64


def plan_on_hopper(planner: Planner, product: DenseProduct) -> Plan | None:
    few, tiled = suits_hopper_linear(planner, product), suits_hopper_gemm(planner, product)
    if few and (not tiled or product.input.shape[0] <= _FEW_TOKENS):
        return plan_hopper_linear(planner, product)
    if not tiled:
        return None
    before, product = with_separate_norm(planner, product)
    return (*before, *plan_hopper_gemm(planner, product))


def with_separate_norm(planner: Planner, product: DenseProduct) -> tuple[Plan, DenseProduct]:
    if not product.gains:
        return (), product
    normed = planner.scratch(product.input.dtype, *product.input.shape)
    norm = plan_norm("plain", 0.0, planner, product.input, product.gains, product.eps, normed, None)
    return norm, product._replace(input=normed, gains=None)

"""Chooses between Hopper's two kernels for a dense product."""

from sgl_prebuilt.ops.common.rows import ceil_div
from sgl_prebuilt.ops.gemm.dense_product import DenseProduct
from sgl_prebuilt.ops.gemm.hopper_gemm import plan_hopper_gemm, suits_hopper_gemm
from sgl_prebuilt.ops.gemm.hopper_linear import MOST_TOKENS, plan_hopper_linear, suits_hopper_linear
from sgl_prebuilt.ops.norm.norm import plan_norm
from sgl_prebuilt.runtime.planner import Plan, Planner

#: The kernel for a few tokens starts sooner, which makes up for reading small weights a few times.
_MOST_PASSES = 4
#: The bytes that it may then read in all, by the size of a weight.
_MOST_READ = {1: 14e6, 2: 20e6}


def plan_on_hopper(planner: Planner, product: DenseProduct) -> Plan | None:
    (rows, width), size = product.weight.shape, product.weight.dtype.itemsize
    passes = ceil_div(product.out.shape[0], MOST_TOKENS)
    is_small = passes <= _MOST_PASSES and passes * rows * width * size <= _MOST_READ.get(size, 0)
    few = suits_hopper_linear(planner, product)
    if not (few and (passes == 1 or is_small)) and suits_hopper_gemm(planner, product):
        before, product = with_separate_norm(planner, product)
        return (*before, *plan_hopper_gemm(planner, product))
    return plan_hopper_linear(planner, product) if few else None


def with_separate_norm(planner: Planner, product: DenseProduct) -> tuple[Plan, DenseProduct]:
    if not product.gains:
        return (), product
    normed = planner.scratch(product.input.dtype, *product.input.shape)
    operands = product.input, product.gains, product.eps, normed
    norm = plan_norm("plain", 0.0, planner, *operands, None, starts_next=product.constant_weight)
    return norm, product._replace(input=normed, gains=None)

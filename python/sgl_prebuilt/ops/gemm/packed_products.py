"""Chooses the kernels for a dense product with weights of four bits."""

import torch

from sgl_prebuilt.ops.common.hopper_panels import fits_panels
from sgl_prebuilt.ops.common.packed_weights import BLOCK_COLUMNS, PackedWeight, group_arguments
from sgl_prebuilt.ops.common.rows import ceil_div, round_up
from sgl_prebuilt.ops.gemm.dense_product import DenseProduct
from sgl_prebuilt.ops.gemm.hopper_gemm import suits_hopper_gemm
from sgl_prebuilt.ops.gemm.hopper_linear import (
    MOST_WIDENED_TOKENS,
    plan_hopper_linear,
    suits_hopper_linear,
)
from sgl_prebuilt.ops.gemm.hopper_products import with_separate_norm
from sgl_prebuilt.ops.gemm.linear import plan_product
from sgl_prebuilt.ops.gemm.packed_job import (
    PackedJob,
    TokenBlocks,
    best_tile,
    plan_portable,
    plan_tiled,
    takes_packed,
    tiled_tokens,
)
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES

#: With more tokens, unpacking the weights once takes less time than widening them for each tile.
_MOST_PACKED_TOKENS = 1024


def plan_packed(planner: Planner, product: DenseProduct, weight: PackedWeight) -> Plan:
    tokens = product.input.shape[0]
    has_tiles = suits_hopper_gemm(planner, product._replace(weight=product.input))
    if not takes_packed(product.input) or (has_tiles and tokens > _MOST_PACKED_TOKENS):
        return _plan_unpacking(planner, product, weight)
    in_one_pass = (
        tokens <= MOST_WIDENED_TOKENS
        and suits_hopper_linear(planner, product._replace(gains=None))
        and fits_panels(weight.scales, weight.zeros)
        and product.out.shape[1] % 8 == 0  # the scales are copied eight rows at a time
    )
    before: Plan = ()
    if not (in_one_pass and product.input.dtype is torch.bfloat16 and fits_panels(product.gains)):
        before, product = with_separate_norm(planner, product)
    if in_one_pass:
        return (*before, *plan_hopper_linear(planner, product))
    fused = product.bias, product.gated, product.residual, product.scale, product.gelu
    return (*before, *_plan_job(planner, PackedJob(product.input, weight, product.out, *fused)))


def _plan_job(planner: Planner, job: PackedJob) -> Plan:
    tokens = job.input.shape[0]

    def blocks_of(size: int) -> TokenBlocks:
        return TokenBlocks(size, ceil_div(tokens, size), ceil_div(tokens, size))

    if sizes := tiled_tokens(planner, job):
        tile = best_tile(planner, job, *map(blocks_of, sizes))
        return plan_tiled(planner, job, blocks_of(tile.tokens))
    return plan_portable(
        planner, job, blocks_of(planner.smallest("packed_linear", "kTokens", tokens))
    )


def _plan_unpacking(planner: Planner, product: DenseProduct, weight: PackedWeight) -> Plan:
    rows, width, dtype = weight.values.shape[0], product.input.shape[1], product.input.dtype
    padded = planner.scratch(dtype, rows, round_up(width, BLOCK_COLUMNS))
    kernel = planner.variant("unpack_weights", TYPE_NAMES[dtype])
    unpacking = kernel.launch(
        (ceil_div(rows, kernel.constants["kRows"]), ceil_div(width, 8 * kernel.threads)),
        out=padded,
        weight=weight.values,
        weight_stride=weight.values.strides[0],
        rows=rows,
        width=width,
        **group_arguments(weight),
    )
    unpacked = padded._replace(shape=(rows, width))
    plain = product._replace(weight=unpacked, packed=None, constant_weight=False)
    return unpacking, *plan_product(planner, plain)

"""Chooses the kernels for a dense product with weights of four bits."""

import torch

from sgl_prebuilt.ops.common.hopper_panels import fits_panels
from sgl_prebuilt.ops.common.packed_weights import BLOCK_COLUMNS, PackedWeight, group_arguments
from sgl_prebuilt.ops.common.rows import ceil_div, round_up
from sgl_prebuilt.ops.gemm.dense_product import DenseProduct
from sgl_prebuilt.ops.gemm.hopper_gemm import suits_hopper_gemm
from sgl_prebuilt.ops.gemm.hopper_linear import (
    LINEAR_ROWS,
    plan_variant,
    suits_hopper_linear,
    variants_for,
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
from sgl_prebuilt.ops.gemm.packed_tiling import PackedTile
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES

#: With more tokens, unpacking the weights once takes less time than widening them for each tile.
_MOST_PACKED_TOKENS = 1024
#: Two passes of the kernel for a few tokens.
_MOST_LINEAR_TOKENS = 64


def plan_packed(planner: Planner, product: DenseProduct, weight: PackedWeight) -> Plan:
    tokens = product.input.shape[0]
    has_tiles = suits_hopper_gemm(planner, product._replace(weight=product.input))
    if not takes_packed(product.input) or (has_tiles and tokens > _MOST_PACKED_TOKENS):
        return _plan_unpacking(planner, product, weight)
    before: Plan = ()
    if not (product.input.dtype is torch.bfloat16 and fits_panels(product.gains)):
        before, product = with_separate_norm(planner, product)
    streamed = _linear_tiles(planner, product, weight)
    job, tile = _job_of(product, weight), None
    choices = [_blocks_of(tokens, size) for size in tiled_tokens(planner, job)]
    if choices or streamed:
        tile = best_tile(planner, job, choices, streamed, product.gains is not None)
    if tile and tile.rows == LINEAR_ROWS:
        return (*before, *plan_variant(planner, product, tile.name))
    norm, product = with_separate_norm(planner, product)
    job = _job_of(product, weight)
    if tile:
        return (*before, *norm, *plan_tiled(planner, job, _blocks_of(tokens, tile.tokens), tile))
    blocks = _blocks_of(tokens, planner.smallest("packed_linear", "kTokens", tokens))
    return (*before, *norm, *plan_portable(planner, job, blocks))


def _linear_tiles(
    planner: Planner, product: DenseProduct, weight: PackedWeight
) -> list[tuple[PackedTile, int]]:
    """hopper_linear's choices for `choose_tile`, if it takes the product."""
    tokens, outputs = product.out.shape
    suits = (
        tokens <= _MOST_LINEAR_TOKENS
        and suits_hopper_linear(planner, product)
        and fits_panels(weight.scales, weight.zeros)
        and outputs % 8 == 0  # the scales are copied eight rows at a time
    )
    return [
        (PackedTile(size, LINEAR_ROWS, split, resident, name), ceil_div(tokens, size))
        for name, size, split, _, resident in (variants_for(planner, product) if suits else ())
    ]


def _job_of(product: DenseProduct, weight: PackedWeight) -> PackedJob:
    fused = product.bias, product.gated, product.residual, product.scale, product.gelu
    return PackedJob(product.input, weight, product.out, *fused)


def _blocks_of(tokens: int, size: int) -> TokenBlocks:
    return TokenBlocks(size, ceil_div(tokens, size), ceil_div(tokens, size))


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

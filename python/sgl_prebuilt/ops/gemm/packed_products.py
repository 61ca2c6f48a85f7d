"""Chooses the kernels for a dense product with weights of four bits."""

from typing import Any

import torch

from sgl_prebuilt.ops.common.hopper_panels import fits_panels
from sgl_prebuilt.ops.common.packed_weights import BLOCK_COLUMNS, PackedWeight, group_arguments
from sgl_prebuilt.ops.common.rows import blocks_in_y_and_z, ceil_div, fits_vectors, round_up
from sgl_prebuilt.ops.gemm.dense_product import DenseProduct
from sgl_prebuilt.ops.gemm.hopper_gemm import suits_hopper_gemm
from sgl_prebuilt.ops.gemm.hopper_linear import plan_hopper_linear, suits_hopper_linear
from sgl_prebuilt.ops.gemm.hopper_products import with_separate_norm
from sgl_prebuilt.ops.gemm.linear import plan_product
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout

#: With more tokens, unpacking the weights once takes less time than reading them many times.
_MOST_PACKED_TOKENS = 128


def plan_packed(planner: Planner, product: DenseProduct, weight: PackedWeight) -> Plan:
    tokens, dtype = product.input.shape[0], product.input.dtype
    has_tiles = suits_hopper_gemm(planner, product._replace(weight=product.input))
    if not takes_packed(product.input) or (has_tiles and tokens > _MOST_PACKED_TOKENS):
        return _plan_unpacking(planner, product, weight)
    on_hopper = (
        suits_hopper_linear(planner, product._replace(gains=None))
        and fits_panels(weight.scales, weight.zeros)
        and product.out.shape[1] % 8 == 0  # the scales are copied eight rows at a time
    )
    before: Plan = ()
    if not (on_hopper and dtype is torch.bfloat16 and fits_panels(product.gains)):
        before, product = with_separate_norm(planner, product)
    if on_hopper:
        return (*before, *plan_hopper_linear(planner, product))
    block_tokens = planner.smallest("packed_linear", "kTokens", tokens)
    blocks = ceil_div(tokens, block_tokens)
    return (*before, *plan_portable(planner, product, weight, block_tokens, blocks))


def takes_packed(input: Layout) -> bool:
    """Whether the kernels that read packed weights can multiply them by this."""
    return input.dtype.itemsize == 2 and fits_vectors(input.shape[1], input)


def plan_portable(
    planner: Planner,
    product: DenseProduct,
    weight: PackedWeight,
    block_tokens: int,
    token_blocks: int,
    **of_experts: Any,
) -> Plan:
    """`of_experts` has the kernel's arguments for a product with an expert for each block."""
    (input, values, out, bias), is_stack = product[:4], len(weight.values.shape) == 3
    kernel = planner.variant("packed_linear", f"{TYPE_NAMES[out.dtype]}_tokens{block_tokens}")
    arguments: dict[str, Any] = {
        "sorted_ids": None,
        "expert_ids": None,
        "total": None,
        "pair_weights": None,
        "pairs_per_row": 1,
        "gate_alpha": 1.0,
        "limit": float("inf"),
        "up_offset": 0.0,
    }
    tiles = ceil_div(out.shape[1], kernel.constants["kRows"] >> product.gated)
    return (
        kernel.launch(
            (tiles, *blocks_in_y_and_z(token_blocks, 1, "rows of input")),
            out=out,
            input=input,
            weight=values,
            bias=bias,
            residual=product.residual,
            out_stride=out.strides[0],
            input_stride=input.strides[0],
            weight_stride=values.strides[-2],
            residual_stride=(product.residual or out).strides[0],
            weight_expert_stride=values.strides[0] * is_stack,
            groups_expert_stride=weight.scales.strides[0] * is_stack,
            bias_expert_stride=bias.strides[0] if bias and is_stack else 0,
            experts=values.shape[0] if is_stack else 1,
            tokens=out.shape[0],
            outputs=out.shape[1],
            width=input.shape[1],
            gated=product.gated,
            scale=product.scale,
            **group_arguments(weight),
            **arguments | of_experts,
        ),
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

"""Hopper's grouped product with 256 rows of weights in a tile, for many pairs and 16 bits."""

from sgl_prebuilt.ops.common.hopper_panels import fits_panels, in_panels
from sgl_prebuilt.ops.common.rows import ceil_div
from sgl_prebuilt.ops.moe.grouped_product import GroupedProduct
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout

_KERNEL = "hopper_moe_wide_gemm"
_BOX_ROWS = 128
LARGE_BLOCK = 192


def fills_large_blocks(pairs_per_expert: float) -> bool:
    """Padding is multiplied in steps of 64 pairs, so a short last block wastes much."""
    just_over = pairs_per_expert < 512 and (pairs_per_expert + 32) % LARGE_BLOCK <= 64
    return pairs_per_expert > LARGE_BLOCK and not just_over


def suits_wide_gemm(planner: Planner, product: GroupedProduct) -> bool:
    return (
        product.weight_scale is None
        and product.block_size in planner.shipped(_KERNEL, "kTilePairs")
        and fits_panels(product.input, product.weights, product.out)
    )


def plan_wide_gemm(
    planner: Planner, product: GroupedProduct, pair_weights: Layout | None = None
) -> Plan:
    """With fp32 `pair_weights`, `[rows, top_k]`, the result is `silu(gate) * up * pair_weights`."""
    out, form = product.out, "gated" if pair_weights else "plain"
    kernel = planner.variant(_KERNEL, f"{TYPE_NAMES[out.dtype]}_{form}_pairs{product.block_size}")
    row_tiles = product.row_tiles(product.block_size)
    tiles = row_tiles * ceil_div(out.shape[1], kernel.constants["kTileColumns"])
    return (
        kernel.launch(
            (min(tiles, planner.device.gpu.multiprocessors),),
            weights=in_panels(product.weights, 1, _BOX_ROWS),
            pair_weights=pair_weights,
            pair_weights_stride=pair_weights.strides[0] if pair_weights else 0,
            max_row_tiles=row_tiles,
            **product.launch_arguments(),
        ),
    )

"""An MoE layer's grouped products on Hopper."""

import math

from sgl_prebuilt.ops.common.fp8_scales import FP8, Scales, find_scales
from sgl_prebuilt.ops.common.hopper_panels import fits_panels, panel_columns
from sgl_prebuilt.ops.common.rows import ceil_div, extent
from sgl_prebuilt.ops.gemm.fp8_inputs import plan_rounding
from sgl_prebuilt.ops.gemm.tiles import (
    COLUMN_STEP,
    MOST_COLUMNS,
    ROWS,
    SPLITS,
    divide_memory,
    operand_map,
    places_for,
)
from sgl_prebuilt.ops.moe.grouped_product import GroupedProduct
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout

_KERNEL = "hopper_moe_gemm"
#: The blocks of pairs in a band. It is odd, or an SM could get every expert's short last block.
_BAND = 7
#: A split must have this many panels to be worth adding up.
_LEAST_SPLIT_STEPS = 6


def suits_hopper(
    planner: Planner, weights: Layout, scales: Layout | None, fp8_inputs: bool, *others: Layout
) -> bool:
    """With FP8 weights, the kernel needs the input rounded to FP8 too."""
    return (
        bool(planner.device.unit(_KERNEL).variants)
        and (fp8_inputs or not scales)
        and fits_panels(weights, *others)
        and all(extent(layout) < 2**34 for layout in others)  # it counts vectors in 31 bits
        and Scales(scales).fit_32_bits()
    )


def hopper_block_size(tokens: int, pairs: int, experts: int) -> int:
    """Padding is not multiplied, so this only divides an expert's pairs evenly among few blocks."""
    mean = pairs / experts
    likely = min(mean + 2 * math.sqrt(mean), tokens)
    blocks = math.ceil(likely / MOST_COLUMNS)
    wanted = likely / blocks if blocks > 1 else min(1.25 * mean + 32, tokens, MOST_COLUMNS)
    return math.ceil(wanted / COLUMN_STEP) * COLUMN_STEP


def plan_hopper_gemm(
    planner: Planner, product: GroupedProduct, pair_weights: Layout | None = None
) -> Plan:
    """With fp32 `pair_weights`, `[rows, top_k]`, the result is `silu(gate) * up * pair_weights`."""
    weights, types = product.weights, TYPE_NAMES[product.out.dtype]
    before: Plan = ()
    input_scales = Scales()
    if weights.dtype is FP8:
        before, rounded, input_scales = plan_rounding(planner, product.input)
        product, types = product._replace(input=rounded), f"{types}_fp8"
    columns = next(n for n in range(MOST_COLUMNS, 0, -COLUMN_STEP) if product.block_size % n == 0)
    (experts, rows, width), across = weights.shape, product.row_tiles(columns)
    down, multiprocessors = ceil_div(rows, ROWS), planner.device.gpu.multiprocessors
    split = _split(down * across, ceil_div(width, panel_columns(weights)), multiprocessors)
    scales = find_scales("weight_scale", product.weight_scale, weights)
    return (
        *before,
        planner.variant(_KERNEL, f"{types}_cluster{split}").launch(
            (split * (down * across if split > 1 else min(down * across, multiprocessors)),),
            weights=operand_map(weights, ROWS, gated=pair_weights is not None),
            pair_weights=pair_weights,
            pair_weights_stride=pair_weights.strides[0] if pair_weights else 0,
            input_scales=input_scales.layout,
            scales_expert_stride=scales.matrix_stride,
            tiles_down=down,
            most_across=across,
            band=_BAND,
            streams_weight=product.out.shape[0] <= experts * columns,
            **divide_memory(columns, has_rounds=True),
            **scales.launch_arguments("weight"),
            **product.launch_arguments(),
        ),
    )


def _split(tiles: int, steps: int, multiprocessors: int) -> int:
    return max(
        split
        for split in SPLITS
        if split == 1
        or (tiles <= places_for(split, multiprocessors) and steps >= split * _LEAST_SPLIT_STEPS)
    )

"""An MoE layer's grouped products on Hopper."""

import math

from sgl_prebuilt.ops.common.fp8_scales import FP8, Scales, find_scales
from sgl_prebuilt.ops.common.hopper_panels import fits_panels, panel_columns
from sgl_prebuilt.ops.common.rows import ceil_div, extent
from sgl_prebuilt.ops.gemm.fp8_inputs import plan_rounding
from sgl_prebuilt.ops.gemm.tiles import (
    COLUMN_STEP,
    SPLITS,
    WIDE_COLUMNS,
    Form,
    Tiling,
)
from sgl_prebuilt.ops.moe.grouped_product import GroupedProduct
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout

_KERNEL = "hopper_moe_gemm"
#: Of an input. The kernel counts its vectors in 31 bits.
MOST_ELEMENTS = 2**34
#: The blocks of pairs in a band. It is odd, or an SM could get every expert's short last block.
_BAND = 7
#: A split must have this many panels to be worth adding up.
_LEAST_SPLIT_STEPS = 4


def suits_hopper(
    planner: Planner, weights: Layout, scales: Layout | None, fp8_inputs: bool, *others: Layout
) -> bool:
    """With FP8 weights, the kernel needs the input rounded to FP8 too."""
    return (
        bool(planner.shipped(_KERNEL, "kSharedBytes"))
        and (fp8_inputs or not scales)
        and fits_panels(weights, *others)
        and all(extent(layout) < MOST_ELEMENTS for layout in others)
        and Scales(scales).fit_32_bits()
    )


def plan_hopper_gemm(
    planner: Planner, product: GroupedProduct, pair_weights: Layout | None = None
) -> Plan:
    """With fp32 `pair_weights`, `[rows, top_k]`, the result is `silu(gate) * up * pair_weights`."""
    return _plan(planner, product, product.out.shape[0], pair_weights)


def plan_sorted_products(
    planner: Planner, first: GroupedProduct, second: GroupedProduct, pair_weights: Layout
) -> Plan:
    """Each `out` has room for every slot. The second one's holds the sorted input until it runs."""
    pairs = math.prod(pair_weights.shape)
    return (
        *_plan(planner, first, pairs, pair_weights, sorted_in=second.out),
        *_plan(planner, second, pairs, is_sorted=True),
    )


def _plan(
    planner: Planner,
    product: GroupedProduct,
    pairs: int,
    pair_weights: Layout | None = None,
    *,
    is_sorted: bool = False,
    sorted_in: Layout | None = None,
) -> Plan:
    weights, input, types = product.weights, product.input, TYPE_NAMES[product.out.dtype]
    before: Plan = ()
    input_scales = None
    if weights.dtype is FP8:
        before, input, by_token = plan_rounding(planner, input)
        input_scales, types = by_token.layout, f"{types}_fp8"
    if sorted_in:
        rows = sorted_in._replace(dtype=input.dtype)
        sorting, input_scales = _plan_sorting(planner, product, pairs, input, input_scales, rows)
        before, input = before + sorting, rows
    gathers, multiprocessors = not (is_sorted or sorted_in), planner.device.gpu.multiprocessors
    form = Form.GATED_WEIGHTS if pair_weights else Form.WEIGHTS
    tiling = _tiling(product, form, gathers, multiprocessors)
    weight_map, input_map, arguments = tiling.launch_arguments(weights, input)
    across = product.row_tiles(tiling.columns)
    scales = find_scales("weight_scale", product.weight_scale, weights)
    arguments |= product._replace(input=input).launch_arguments() | {"pairs": pairs}
    # Gathered columns have no edge, and nor do sorted ones, which come in whole blocks.
    arguments |= {"input": input if gathers else None, "last_column_start": 2**30}
    return (
        *before,
        planner.variant(_KERNEL, f"{types}_cluster{tiling.cluster}").launch(
            (tiling.blocks(arguments["down"] * across, multiprocessors),),
            weights=weight_map,
            sorted_input=input_map,
            pair_weights=pair_weights,
            pair_weights_stride=pair_weights.strides[0] if pair_weights else 0,
            input_scales=input_scales,
            scales_expert_stride=scales.matrix_stride,
            sorts_output=sorted_in is not None,
            most_across=across,
            band=_BAND,
            streams_weight=pairs <= weights.shape[0] * tiling.columns,
            **scales.launch_arguments("weight"),
            **arguments,
        ),
    )


def _tiling(product: GroupedProduct, form: Form, gathers: bool, multiprocessors: int) -> Tiling:
    columns = next(n for n in range(WIDE_COLUMNS, 0, -COLUMN_STEP) if product.block_size % n == 0)
    _, rows, width = product.weights.shape
    if not gathers:
        return Tiling(form, columns, tall=2)
    whole, steps = Tiling(form, columns), ceil_div(width, panel_columns(product.weights))
    tiles = whole.down(rows) * product.row_tiles(columns)
    for split in reversed(SPLITS):
        tiling = whole._replace(split=split)
        if tiles <= tiling.places(multiprocessors) and steps >= split * _LEAST_SPLIT_STEPS:
            return tiling
    return whole


def _plan_sorting(
    planner: Planner,
    product: GroupedProduct,
    pairs: int,
    input: Layout,
    scales: Layout | None,
    out: Layout,
) -> tuple[Plan, Layout | None]:
    (slots, width), vector = out.shape, 16 // input.dtype.itemsize
    out_scales = scales and planner.scratch(scales.dtype, slots)
    kernel = planner.variant("moe_sort_rows", "vector")
    sorting = kernel.launch(
        (ceil_div(32 * slots, kernel.threads),),
        out=out,
        out_scales=out_scales,
        input=input,
        input_scales=scales,
        sorted_ids=product.sorted_ids,
        total=product.total,
        input_stride=input.strides[0] // vector,
        width=width // vector,
        slots=slots,
        pairs=pairs,
        pairs_per_row=product.top_k,
    )
    return (sorting,), out_scales

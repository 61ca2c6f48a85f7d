"""An MoE layer's grouped products on Hopper."""

import math
from enum import IntEnum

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
#: From this many pairs for each expert, the L2 cache's bandwidth limits a product that gathers.
_MANY_PAIRS = 192
#: From these intermediate sizes, sorted rows gain more than they cost in each product.
_SORTS_FIRST, _SORTS_SECOND = 1280, 384


class Sorting(IntEnum):
    """Which of a layer's products get a row of input for each slot, instead of gathering rows.

    Two blocks can then share their loads. The first product's rows take a launch to sort.
    """

    NEITHER = 0
    SECOND = 1
    BOTH = 2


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


def hopper_block_size(tokens: int, pairs: int, experts: int) -> int:
    """Padding is not multiplied, so this only divides an expert's pairs evenly among few blocks."""
    mean = pairs / experts
    blocks = math.ceil(mean / WIDE_COLUMNS)
    wanted = min((mean + 3 * math.sqrt(mean) + COLUMN_STEP) / blocks, tokens, WIDE_COLUMNS)
    return math.ceil(wanted / COLUMN_STEP) * COLUMN_STEP


def choose_sorting(pairs: int, slots: int, w2: Layout) -> Sorting:
    experts, width, intermediate = w2.shape
    if pairs < _MANY_PAIRS * experts or intermediate < _SORTS_SECOND:
        return Sorting.NEITHER
    # The scratch memory stays within what `fused_moe` states.
    has_room = slots * (intermediate + width) <= pairs * (3 * intermediate + width)
    return Sorting.BOTH if has_room and intermediate >= _SORTS_FIRST else Sorting.SECOND


def plan_hopper_experts(
    planner: Planner,
    first: GroupedProduct,
    second: GroupedProduct,
    pair_weights: Layout,
    sorting: Sorting,
) -> Plan:
    """Both products, with `silu(gate) * up * pair_weights` between them. Those are fp32.

    Sorted rows of the first product's input are kept in the second one's `out` until it runs.
    """
    pairs, room = math.prod(pair_weights.shape), second.out if sorting == Sorting.BOTH else None
    return (
        *_plan(planner, first, pairs, pair_weights, sorted_in=room, sorts_output=bool(sorting)),
        *_plan(planner, second, pairs, is_sorted=bool(sorting)),
    )


def plan_hopper_gemm(planner: Planner, product: GroupedProduct) -> Plan:
    return _plan(planner, product, product.out.shape[0])


def _plan(
    planner: Planner,
    product: GroupedProduct,
    pairs: int,
    pair_weights: Layout | None = None,
    *,
    is_sorted: bool = False,
    sorted_in: Layout | None = None,
    sorts_output: bool = False,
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
            sorts_output=sorts_output,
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

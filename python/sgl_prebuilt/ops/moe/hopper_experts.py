"""Chooses how Hopper runs the two products of an MoE layer.

With many pairs for each expert, the L2 cache's bandwidth limits a tile that gathers its inputs.
There are two ways to load less, which suit experts of different widths.
"""

import math
from enum import Enum, auto

from sgl_prebuilt.ops.common.rows import round_up
from sgl_prebuilt.ops.gemm.tiles import COLUMN_STEP, WIDE_COLUMNS
from sgl_prebuilt.ops.moe.grouped_product import GroupedProduct
from sgl_prebuilt.ops.moe.hopper_moe_gemm import plan_hopper_gemm, plan_sorted_products
from sgl_prebuilt.ops.moe.hopper_moe_wide_gemm import (
    LARGE_BLOCK,
    fills_large_blocks,
    plan_wide_gemm,
)
from sgl_prebuilt.ops.moe.moe_alignment import slots_needed
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import Layout

_MANY_PAIRS = 192
#: The intermediate sizes from which those ways pay.
_LEAST_WIDE, _LEAST_SORTED = 384, 1280


class Way(Enum):
    GATHERED = auto()
    #: Tiles have twice the rows of weights.
    WIDE = auto()
    #: A launch first copies the input to a row for each slot, so that two blocks can share loads.
    SORTED = auto()


def choose_way(tokens: int, pairs: int, w1: Layout, w2: Layout) -> tuple[Way, int]:
    """Also returns the block size."""
    experts, width, intermediate = w2.shape
    mean = pairs / experts
    # Padding is not multiplied, so this only divides an expert's pairs evenly among few blocks.
    likely = (mean + 3 * math.sqrt(mean) + COLUMN_STEP) / math.ceil(mean / WIDE_COLUMNS)
    block_size = round_up(math.ceil(min(likely, tokens, WIDE_COLUMNS)), COLUMN_STEP)
    if mean >= _MANY_PAIRS and intermediate >= _LEAST_SORTED:
        # The scratch memory must stay within what `fused_moe` states.
        slots = slots_needed(pairs, experts, block_size)
        if slots * (intermediate + width) <= pairs * (3 * intermediate + width):
            return Way.SORTED, block_size
    is_fp8 = 1 in (w1.dtype.itemsize, w2.dtype.itemsize)
    if not is_fp8 and intermediate >= _LEAST_WIDE and fills_large_blocks(mean):
        return Way.WIDE, LARGE_BLOCK
    return Way.GATHERED, block_size


def plan_hopper_experts(
    planner: Planner, way: Way, first: GroupedProduct, second: GroupedProduct, pair_weights: Layout
) -> Plan:
    """Between the products comes `silu(gate) * up * pair_weights`. Those are fp32."""
    if way is Way.SORTED:
        return plan_sorted_products(planner, first, second, pair_weights)
    plan = plan_wide_gemm if way is Way.WIDE else plan_hopper_gemm
    return plan(planner, first, pair_weights) + plan(planner, second)

"""Hopper's kernel for a few tokens, which reads the weights once for every 64."""

import functools

from sgl_prebuilt.ops.common.fp8_scales import FP8
from sgl_prebuilt.ops.common.hopper_panels import fits_panels, in_panels, panel_columns
from sgl_prebuilt.ops.common.rows import blocks_in_y_and_z, ceil_div
from sgl_prebuilt.ops.gemm.dense_product import DenseProduct
from sgl_prebuilt.runtime.device import Device
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES

KERNEL = "hopper_linear"
_TILE_ROWS = 64
_SHAPE = "kTokens", "kSplit", "kStages", "kResidentBlocks"
#: Bytes of shared memory that the hardware reserves for a block.
_RESERVED = 1024
#: A cluster must lie within one group of SMs, so clusters cannot fill every place.
_USABLE_BY_CLUSTERS = 0.8


@functools.lru_cache(1024)
def _choose_variant(device: Device, types: str, tokens: int, tiles: int, panels: int) -> str:
    """Speed comes from having many weights on their way at once, in a single wave of blocks."""
    gpu, ranks = device.gpu, {}
    shapes = {
        name: (entry.shared, *(int(str(entry.constants[key])) for key in _SHAPE))
        for name, entry in device.unit(KERNEL).variants.items()
        if name.startswith(f"{types}_tokens")
    }
    sizes = {shape[1] for shape in shapes.values()}
    fewest = min((size for size in sizes if size >= tokens), default=max(sizes))
    # With a few waves of long blocks, much of the GPU idles during the last. Halves end it sooner.
    halved = 2 < tiles / gpu.multiprocessors <= 8 and panels >= 64
    for name, (shared, block_tokens, split, stages, by_registers) in shapes.items():
        if block_tokens != fewest:
            continue
        resident = min((gpu.max_shared + _RESERVED) // (shared + _RESERVED), by_registers)
        places, blocks = resident * gpu.multiprocessors, tiles * split
        fits = split == 1 or (blocks <= _USABLE_BY_CLUSTERS * places and panels >= 4 * split)
        if not (split == 2 if halved else fits):
            continue
        # With several waves, the last is the one that is short of loads.
        in_flight = min(blocks, 2 * gpu.multiprocessors if split == 1 else places) * min(
            stages, ceil_div(panels, split)
        )
        ranks[name] = in_flight, blocks >= gpu.multiprocessors, stages
    return max(ranks, key=ranks.__getitem__)


def suits_hopper_linear(planner: Planner, product: DenseProduct) -> bool:
    # With gated blocks of scales, a warp's 16 rows must lie in one block.
    straddles = product.gated and product.weight_scales.group_stride and product.out.shape[1] % 16
    return (
        bool(planner.shipped(KERNEL, "kTokens"))
        and fits_panels(product.input, product.weight, product.gains)
        and product.out.dtype.itemsize == 2
        and not (straddles or product.input_scales.group_stride)
    )


def plan_hopper_linear(planner: Planner, product: DenseProduct, name: str | None = None) -> Plan:
    (tokens, width), weight = product.input.shape, product.weight
    tiles, panels = ceil_div(weight.shape[0], _TILE_ROWS), ceil_div(width, panel_columns(weight))
    types = TYPE_NAMES[product.out.dtype]
    if weight.dtype is FP8:
        types += "_w8a8" if product.input.dtype is FP8 else "_w8a16"
    rounded = planner.smallest(KERNEL, "kTokens", tokens)
    kernel = planner.variant(
        KERNEL, name or _choose_variant(planner.device, types, rounded, tiles, panels)
    )
    token_blocks = blocks_in_y_and_z(tokens, kernel.constants["kTokens"], "rows of input")
    return (
        kernel.launch(
            (tiles * kernel.constants["kSplit"], *token_blocks),
            weight=in_panels(weight, _TILE_ROWS // 2),
            input_scales=product.input_scales.layout,
            input_scales_stride=product.input_scales.row_stride,
            **product.linear_arguments(),
        ),
    )

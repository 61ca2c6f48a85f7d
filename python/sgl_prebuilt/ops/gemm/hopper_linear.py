"""Hopper's kernel for a few tokens, which reads the weights once for every 64."""

import functools
from typing import NamedTuple

from sgl_prebuilt.ops.common.fp8_scales import FP8
from sgl_prebuilt.ops.common.hopper_panels import fits_panels, in_panels, panel_columns
from sgl_prebuilt.ops.common.packed_weights import group_arguments
from sgl_prebuilt.ops.common.rows import blocks_in_y_and_z, ceil_div, round_up
from sgl_prebuilt.ops.gemm.dense_product import DenseProduct
from sgl_prebuilt.runtime.device import Device
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES

MOST_TOKENS = 64
#: For FP8 or packed weights that are widened to the input's type.
_MOST_WIDENED_TOKENS = 32
LINEAR_ROWS = 64
#: Bytes of shared memory that the hardware reserves for a block.
_RESERVED = 1024
#: A cluster must lie within one group of SMs, so clusters cannot fill every place.
_USABLE_BY_CLUSTERS = 0.8


class LinearVariant(NamedTuple):
    name: str
    tokens: int
    split: int
    stages: int
    #: Its blocks that an SM holds at once.
    resident: int


def has_hopper_linear(device: Device) -> bool:
    return bool(device.shipped("hopper_linear_bf16_16", "kTokens"))


def suits_hopper_linear(planner: Planner, product: DenseProduct) -> bool:
    # With gated blocks of scales, a warp's 16 rows must lie in one block.
    straddles = product.gated and product.weight_scales.group_stride and product.out.shape[1] % 16
    return (
        fits_panels(product.input, product.weight, product.gains)
        and product.out.dtype.itemsize == 2
        and not (straddles or product.input_scales.group_stride)
        and bool(planner.shipped(_kernel(product)[0], "kTokens"))
    )


def plan_hopper_linear(planner: Planner, product: DenseProduct) -> Plan:
    """The weights are not packed."""
    tokens, weight, variants = product.out.shape[0], product.weight, variants_for(planner, product)
    tiles = ceil_div(weight.shape[0], LINEAR_ROWS) * ceil_div(tokens, variants[0].tokens)
    panels = ceil_div(weight.shape[1], panel_columns(weight))
    sizes = tiles, panels, planner.device.gpu.multiprocessors
    variant = (
        _for_constant_weights(variants, weight.dtype is FP8, *sizes)
        if product.constant_weight
        else _for_other_weights(variants, *sizes)
    )
    return plan_variant(planner, product, variant.name)


def variants_for(planner: Planner, product: DenseProduct) -> tuple[LinearVariant, ...]:
    name, wanted = _kernel(product)
    return _variants(planner.device, name, planner.smallest(name, "kTokens", wanted))


def plan_variant(planner: Planner, product: DenseProduct, name: str) -> Plan:
    kernel, weight = planner.variant(_kernel(product)[0], name), product.weight
    across = ceil_div(weight.shape[0], LINEAR_ROWS) * kernel.constants["kSplit"]
    down = blocks_in_y_and_z(product.out.shape[0], kernel.constants["kTokens"], "rows of input")
    return (
        kernel.launch(
            (across, *down),
            weight=in_panels(weight, LINEAR_ROWS // 2),
            input_scales=product.input_scales.layout,
            input_scales_stride=product.input_scales.row_stride,
            **product.linear_arguments(),
            **group_arguments(product.packed),
        ),
    )


def _kernel(product: DenseProduct) -> tuple[str, int]:
    """Its name, and the tokens that a block must take if they are shared out evenly."""
    types, most, tokens = TYPE_NAMES[product.out.dtype], MOST_TOKENS, product.out.shape[0]
    if product.input.dtype is FP8:
        types += "_w8a8"
    elif product.weight.dtype is FP8:
        types, most = f"{types}_w8a16", _MOST_WIDENED_TOKENS
    elif product.packed:
        types, most = f"{types}_w4a16", _MOST_WIDENED_TOKENS
    wanted = ceil_div(tokens, ceil_div(tokens, most))
    return f"hopper_linear_{types}_{round_up(wanted, 16)}", wanted


@functools.lru_cache(256)
def _variants(device: Device, kernel: str, tokens: int) -> tuple[LinearVariant, ...]:
    variants = []
    for name, entry in device.unit(kernel).variants.items():
        own_tokens, split, stages, by_registers = (
            int(str(entry.constants[key]))
            for key in ("kTokens", "kSplit", "kStages", "kResidentBlocks")
        )
        by_memory = (device.gpu.max_shared + _RESERVED) // (entry.shared + _RESERVED)
        if own_tokens == tokens:
            variants.append(
                LinearVariant(name, tokens, split, stages, min(by_memory, by_registers))
            )
    return tuple(variants)


@functools.lru_cache(1024)
def _for_constant_weights(
    variants: tuple[LinearVariant, ...], is_fp8: bool, tiles: int, panels: int, multiprocessors: int
) -> LinearVariant:
    """Speed comes from having many weights on their way at once, in a single wave of blocks."""
    wanted = _split_for_a_short_end(variants[0].tokens, is_fp8, tiles, panels, multiprocessors)
    ranks = {}
    for variant in variants:
        _, _, split, stages, resident = variant
        places, blocks = resident * multiprocessors, tiles * split
        fits = split == 1 or (blocks <= _USABLE_BY_CLUSTERS * places and panels >= 3 * split)
        if not (split == wanted if wanted else fits):
            continue
        # With several waves, the last is the one that is short of loads.
        running = min(blocks, 2 * multiprocessors if split == 1 else places)
        in_flight = running * min(stages, ceil_div(panels, split))
        ranks[variant] = in_flight, min(blocks, multiprocessors), stages
    return max(ranks, key=ranks.__getitem__)


def _split_for_a_short_end(
    tokens: int, is_fp8: bool, tiles: int, panels: int, multiprocessors: int
) -> int:
    """Much of the GPU idles while the last long blocks run. It gives 0 if that matters little."""
    if 2 < tiles / multiprocessors <= 8 and panels >= (16 if tokens <= 32 else 64):
        # FP8 blocks are shorter, so a split pays only if over half of the last wave is empty.
        return 2 if not is_fp8 or 0 < tiles % (2 * multiprocessors) < multiprocessors else 0
    return 8 if tiles < multiprocessors and panels >= 160 and tokens <= 16 else 0


def _for_other_weights(
    variants: tuple[LinearVariant, ...], tiles: int, panels: int, multiprocessors: int
) -> LinearVariant:
    """They cannot be loaded early, so more blocks than about one for each SM only add work."""
    most = max(min(1.25 * multiprocessors / tiles, panels), 1)
    split = max(variant.split for variant in variants if variant.split <= most)
    stages = 6 if panels >= 12 * split and tiles * split <= multiprocessors else 4
    fitting = [each for each in variants if each.split == split and each.stages <= stages]
    return max(fitting, key=lambda variant: variant.stages)

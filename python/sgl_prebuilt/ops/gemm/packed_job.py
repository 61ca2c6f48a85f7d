"""The launch of a product with packed weights, dense or of experts. See packed_job.cuh."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from sgl_prebuilt.ops.common.hopper_panels import fits_panels
from sgl_prebuilt.ops.common.packed_weights import BLOCK_COLUMNS, PackedWeight, group_arguments
from sgl_prebuilt.ops.common.rows import blocks_in_y_and_z, ceil_div, fits_vectors
from sgl_prebuilt.ops.gemm.packed_tiling import PackedSizes, PackedTile, choose_tile, tiles
from sgl_prebuilt.runtime.device import LoadedVariant
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout


class PackedJob(NamedTuple):
    input: Layout
    weight: PackedWeight
    out: Layout
    bias: Layout | None = None
    gated: bool = False
    residual: Layout | None = None
    scale: float = 1.0
    gelu: bool = False
    # The others are for experts.
    pair_weights: Layout | None = None
    pairs_per_row: int = 1
    gate_alpha: float = 1.0
    limit: float = math.inf
    up_offset: float = 0.0


class TokenBlocks(NamedTuple):
    """How the rows of `out` are shared out among blocks."""

    tokens: int
    launched: int
    #: How many of them are likely to have any tokens.
    busy: int
    expert_ids: Layout | None = None
    sorted_ids: Layout | None = None
    total: Layout | None = None


def takes_packed(input: Layout) -> bool:
    """Whether the kernels that read packed weights can multiply them by this."""
    return input.dtype.itemsize == 2 and fits_vectors(input.shape[1], input)


def tiled_tokens(planner: Planner, job: PackedJob) -> list[int]:
    """How many tokens Hopper's tiles can have, in ascending order. Without such tiles, it is []."""
    input, weight = job.input, job.weight
    addressable = all(
        rows.shape[-2] * rows.strides[-2] * rows.dtype.itemsize < 16 * 2**31
        for rows in (input, weight.values)
    )
    aligned = fits_panels(input, job.out, job.bias, job.residual, weight.scales, weight.zeros)
    return planner.shipped(_tiled_kernel(job), "kTokens") if aligned and addressable else []


def best_tile(
    planner: Planner,
    job: PackedJob,
    choices: Iterable[TokenBlocks],
    others: Iterable[tuple[PackedTile, int]] = (),
    has_norm: bool = False,
) -> PackedTile:
    """`others` are further choices for `choose_tile`."""
    rows, width = job.weight.values.shape[-2], job.input.shape[1]
    sizes = PackedSizes(rows, ceil_div(width, BLOCK_COLUMNS), has_norm)
    own = ((tile, blocks.busy) for blocks in choices for tile in tiles(sizes, blocks.tokens))
    return choose_tile(sizes, (*own, *others), planner.device.gpu.multiprocessors)


def plan_tiled(
    planner: Planner, job: PackedJob, blocks: TokenBlocks, tile: PackedTile | None = None
) -> Plan:
    tile = tile or best_tile(planner, job, [blocks])
    return _plan(planner.variant(_tiled_kernel(job), tile.name), job, blocks, tile.split)


def plan_portable(planner: Planner, job: PackedJob, blocks: TokenBlocks) -> Plan:
    name = f"{TYPE_NAMES[job.out.dtype]}_tokens{blocks.tokens}"
    return _plan(planner.variant("packed_linear", name), job, blocks, 1)


def _tiled_kernel(job: PackedJob) -> str:
    return f"hopper_packed_gemm_{TYPE_NAMES[job.out.dtype]}"


def _plan(kernel: LoadedVariant, job: PackedJob, blocks: TokenBlocks, split: int) -> Plan:
    out, values, is_stack = job.out, job.weight.values, blocks.expert_ids is not None
    across = ceil_div(out.shape[1], kernel.constants["kRows"] >> job.gated)
    return (
        kernel.launch(
            (across * split, *blocks_in_y_and_z(blocks.launched, 1, "rows of input")),
            **job._asdict() | {"weight": values},
            sorted_ids=blocks.sorted_ids,
            expert_ids=blocks.expert_ids,
            total=blocks.total,
            out_stride=out.strides[0],
            input_stride=job.input.strides[0],
            weight_stride=values.strides[-2],
            residual_stride=(job.residual or out).strides[0],
            weight_expert_stride=values.strides[0] * is_stack,
            groups_expert_stride=job.weight.scales.strides[0] * is_stack,
            bias_expert_stride=job.bias.strides[0] if job.bias and is_stack else 0,
            experts=values.shape[0] if is_stack else 1,
            tokens=out.shape[0],
            outputs=out.shape[1],
            width=job.input.shape[1],
            **group_arguments(job.weight),
        ),
    )

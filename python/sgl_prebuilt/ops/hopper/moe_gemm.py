"""An MoE layer's grouped products on Hopper, for large blocks of pairs."""

import torch

from sgl_prebuilt.ops.hopper.panels import fits_panels, in_panels
from sgl_prebuilt.ops.rows import ceil_div
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout

_KERNEL = "hopper_moe_gemm"
_BOX_ROWS = 128


def plan_hopper_gemm(
    planner: Planner,
    input: Layout,
    weights: Layout,
    sorted_ids: Layout,
    expert_ids: Layout,
    total: Layout,
    block_size: int,
    top_k: int,
    out: Layout,
    pair_weights: Layout | None = None,
) -> Plan | None:
    """With `pair_weights`, `[rows, top_k]`, the result is `silu(gate) * up * pair_weights`."""
    if not (
        any(block_size % pairs == 0 for pairs in planner.shipped(_KERNEL, "kTilePairs"))
        and fits_panels(input, weights, out)
        and (pair_weights is None or pair_weights.dtype is torch.float32)
    ):
        return None
    form = "gated" if pair_weights else "plain"
    kernel = planner.variant(_KERNEL, f"{TYPE_NAMES[out.dtype]}_{form}")
    (pairs, n), (experts, _, k) = out.shape, weights.shape
    row_tiles = sorted_ids.shape[0] // block_size * (block_size // kernel.constants["kTilePairs"])
    tiles = row_tiles * ceil_div(n, kernel.constants["kTileColumns"])
    return (
        kernel.launch(
            (min(tiles, planner.device.gpu.multiprocessors),),
            weights=in_panels(weights, 1, _BOX_ROWS),
            out=out,
            input=input,
            pair_weights=pair_weights,
            sorted_ids=sorted_ids,
            expert_ids=expert_ids,
            total=total,
            out_stride=out.strides[0],
            input_stride=input.strides[0],
            pair_weights_stride=pair_weights.strides[0] if pair_weights else 0,
            n=n,
            k=k,
            pairs=pairs,
            pairs_per_row=top_k,
            experts=experts,
            block_size=block_size,
            max_row_tiles=row_tiles,
        ),
    )

"""`fused_linear` on Hopper, which reads the weights once for every 64 tokens."""

import functools

from sgl_prebuilt.ops.hopper.panels import PANEL_COLUMNS, fits_panels, in_panels
from sgl_prebuilt.ops.rows import blocks_in_y_and_z, ceil_div
from sgl_prebuilt.runtime.device import Device
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout

KERNEL = "hopper_linear"
_TILE_ROWS = 64
#: Bytes of shared memory that the hardware reserves for a block, and the blocks that the registers
#: of an SM allow.
_RESERVED, _MAX_RESIDENT = 1024, 4
#: A cluster must lie within one group of SMs, so clusters cannot fill every place.
_USABLE_BY_CLUSTERS = 0.8


@functools.lru_cache(1024)
def _choose_variant(device: Device, dtype: str, tokens: int, tiles: int, panels: int) -> str:
    """Speed comes from having many weights on their way at once, in a single wave of blocks."""
    gpu, ranks = device.gpu, {}
    # With a few waves of long blocks, much of the GPU idles during the last. Halves end it sooner.
    halved = 2 < tiles / gpu.multiprocessors <= 8 and panels >= 64
    for name, entry in device.unit(KERNEL).variants.items():
        if not name.startswith(f"{dtype}_tokens{tokens}_"):
            continue
        split, stages = (int(str(entry.constants[key])) for key in ("kSplit", "kStages"))
        resident = min((gpu.max_shared + _RESERVED) // (entry.shared + _RESERVED), _MAX_RESIDENT)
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


def plan_hopper_linear(
    planner: Planner,
    input: Layout,
    weight: Layout,
    bias: Layout | None,
    gains: Layout | None,
    eps: float,
    gated: bool,
    residual: Layout | None,
    scale: float,
    constant_weight: bool,
    out: Layout,
) -> Plan | None:
    if not (planner.shipped(KERNEL, "kTokens") and fits_panels(input, weight, gains)):
        return None
    (tokens, width), outputs = input.shape, out.shape[1]
    block_tokens = planner.smallest(KERNEL, "kTokens", tokens)
    tiles, panels = ceil_div(weight.shape[0], _TILE_ROWS), ceil_div(width, PANEL_COLUMNS)
    name = _choose_variant(planner.device, TYPE_NAMES[input.dtype], block_tokens, tiles, panels)
    kernel = planner.variant(KERNEL, name)
    token_blocks = blocks_in_y_and_z(tokens, block_tokens, "rows of input")
    return (
        kernel.launch(
            (tiles * kernel.constants["kSplit"], *token_blocks),
            input=input,
            weight=in_panels(weight, _TILE_ROWS // 2),
            out=out,
            bias=bias,
            gains=gains,
            residual=residual,
            out_stride=out.strides[0],
            input_stride=input.strides[0],
            residual_stride=(residual or out).strides[0],
            tokens=tokens,
            outputs=outputs,
            width=width,
            gated=gated,
            constant_weight=constant_weight,
            eps=eps,
            scale=scale,
        ),
    )

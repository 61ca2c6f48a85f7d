"""Hopper's tiled kernel, for `fused_linear` and `fp8_scaled_mm` with many tokens."""

from sgl_prebuilt.ops.common.fp8_scales import FP8
from sgl_prebuilt.ops.common.hopper_panels import fits_panels, panel_columns
from sgl_prebuilt.ops.common.rows import ceil_div, round_up
from sgl_prebuilt.ops.gemm.dense_product import DenseProduct
from sgl_prebuilt.ops.gemm.tiles import COLUMN_STEP, Form
from sgl_prebuilt.ops.gemm.tiling import Sizes, choose_tiling
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensor_map import tensor_map
from sgl_prebuilt.runtime.tensors import TYPE_NAMES

_KERNEL = "hopper_gemm"
_MOST_TOKENS = 2**30  # leaves room in the kernel's 32-bit arithmetic
#: The columns of a band. Its tiles run together, and share both operands in the L2 cache.
_BAND_COLUMNS = 2048
#: The tokens and outputs that TileStorer copies at a time.
_RESULT_BOXES = {Form.TOKENS: (64, 32), Form.WEIGHTS: (16, 64), Form.GATED_WEIGHTS: (16, 32)}


def suits_hopper_gemm(planner: Planner, product: DenseProduct) -> bool:
    return (
        bool(planner.shipped(_KERNEL, "kSharedBytes"))
        and product.out.shape[0] <= _MOST_TOKENS
        and product.input.dtype is product.weight.dtype
        and fits_panels(product.input, product.weight, product.out, product.residual)
        and product.input_scales.fit_32_bits()
        and product.weight_scales.fit_32_bits()
    )


def _sizes_of(product: DenseProduct) -> Sizes:
    (tokens, width), weight = product.input.shape, product.weight
    return Sizes(
        round_up(tokens, COLUMN_STEP),  # so that nearby counts share a choice
        weight.shape[0],
        ceil_div(width, panel_columns(weight)),
        weight.dtype is FP8,
        product.gated,
        bool(product.input_scales.group_stride),
        bool(product.weight_scales.group_stride),
    )


def plan_hopper_gemm(planner: Planner, product: DenseProduct) -> Plan:
    """The product has no norm."""
    sizes, multiprocessors = _sizes_of(product), planner.device.gpu.multiprocessors
    tiling = choose_tiling(sizes, multiprocessors)
    operands = [(product.weight, product.weight_scales), (product.input, product.input_scales)]
    of_tokens = tiling.form == Form.TOKENS
    (rows, row_scales), (columns, column_scales) = operands[:: -1 if of_tokens else 1]
    row_map, column_map, arguments = tiling.launch_arguments(rows, columns)
    down, across = arguments["down"], tiling.across(columns.shape[0])
    types = TYPE_NAMES[product.out.dtype] + "_fp8" * sizes.is_fp8
    box = _RESULT_BOXES[tiling.form]
    is_one_wave = down * across <= tiling.places(multiprocessors)
    return (
        planner.variant(_KERNEL, f"{types}_cluster{tiling.cluster}").launch(
            (tiling.blocks(down * across, multiprocessors),),
            rows=row_map,
            columns=column_map,
            across=across,
            band=tiling.across(_BAND_COLUMNS),
            streams_weight=is_one_wave or (down if of_tokens else across) == 1,
            **arguments,
            out=tensor_map(product.out, box, swizzle=2 * box[1]),
            residual=tensor_map(product.residual or product.out, box, swizzle=2 * box[1]),
            has_residual=product.residual is not None,
            gelu=product.gelu,
            bias=product.bias,
            scale=product.scale,
            constant_weight=product.constant_weight,
            row_count=rows.shape[0] >> product.gated,
            column_count=columns.shape[0],
            **row_scales.launch_arguments("rows"),
            **column_scales.launch_arguments("columns"),
        ),
    )

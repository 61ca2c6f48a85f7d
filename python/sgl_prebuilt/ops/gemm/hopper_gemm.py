"""Hopper's tiled kernel, for `fused_linear` and `fp8_scaled_mm` with many tokens."""

from sgl_prebuilt.ops.common.fp8_scales import FP8
from sgl_prebuilt.ops.common.hopper_panels import fits_panels, panel_columns
from sgl_prebuilt.ops.common.rows import ceil_div
from sgl_prebuilt.ops.gemm.dense_product import DenseProduct
from sgl_prebuilt.ops.gemm.tiles import ROWS, divide_memory, operand_map
from sgl_prebuilt.ops.gemm.tiling import Sharing, Sizes, Tiling, choose_tiling
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES

KERNEL = "hopper_gemm"
#: The columns of a band. Its tiles run together, and share both operands in the L2 cache.
_BAND_COLUMNS = 2048


def suits_hopper_gemm(planner: Planner, product: DenseProduct) -> bool:
    return (
        bool(planner.device.unit(KERNEL).variants)
        and product.input.dtype is product.weight.dtype
        and fits_panels(product.input, product.weight, product.out, product.residual)
        and product.input_scales.fit_32_bits()
        and product.weight_scales.fit_32_bits()
    )


def sizes_of(product: DenseProduct) -> Sizes:
    (tokens, width), weight = product.input.shape, product.weight
    return Sizes(
        tokens,
        weight.shape[0],
        ceil_div(width, panel_columns(weight)),
        weight.dtype is FP8,
        product.gated,
        bool(product.input_scales.group_stride),
        bool(product.weight_scales.group_stride),
    )


def plan_hopper_gemm(planner: Planner, product: DenseProduct, tiling: Tiling | None = None) -> Plan:
    """The product has no norm."""
    sizes, multiprocessors = sizes_of(product), planner.device.gpu.multiprocessors
    tiling = tiling or choose_tiling(sizes, multiprocessors)
    weight_rows, columns, sharing, split = tiling
    (down, across), cluster = tiling.counts(sizes), 2 if sharing else split
    clusters = down * across if split > 1 else min(down * across, multiprocessors // cluster)
    operands = [(product.input, product.input_scales), (product.weight, product.weight_scales)]
    (of_rows, row_scales), (of_columns, column_scales) = operands[:: -1 if weight_rows else 1]
    types = TYPE_NAMES[product.out.dtype] + "_fp8" * sizes.is_fp8
    return (
        planner.variant(KERNEL, f"{types}_cluster{cluster}").launch(
            (clusters * cluster,),
            rows=operand_map(of_rows, ROWS >> (sharing == Sharing.ROWS), gated=product.gated),
            columns=operand_map(of_columns, columns >> (sharing == Sharing.COLUMNS)),
            steps=sizes.steps,
            form=weight_rows + product.gated,
            sharing=int(sharing),
            tiles_down=down,
            tiles_across=across,
            band=_BAND_COLUMNS // columns >> (sharing == Sharing.ROWS),
            streams_weight=down * across == clusters or (across if weight_rows else down) == 1,
            **divide_memory(columns, has_rounds=clusters < down * across),
            **product.result_arguments(),
            **row_scales.launch_arguments("rows"),
            **column_scales.launch_arguments("columns"),
        ),
    )

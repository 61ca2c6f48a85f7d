"""The grouped matrix product of an MoE layer, over the blocks that `moe_align` makes."""

from torch import Tensor

from sgl_prebuilt.ops.common.fp8_scales import FP8, SCALES, check_weight, dequantise, find_scales
from sgl_prebuilt.ops.common.rows import ceil_div, empty_beside, fits_vectors, has_rows, is_count
from sgl_prebuilt.ops.gemm.quant_groups import plan_groups_of_128
from sgl_prebuilt.ops.moe.grouped_product import GroupedProduct
from sgl_prebuilt.ops.moe.hopper_moe_gemm import plan_hopper_gemm, suits_hopper
from sgl_prebuilt.ops.moe.hopper_moe_wide_gemm import plan_wide_gemm, suits_wide_gemm
from sgl_prebuilt.runtime.contract import FLOATS, INT32, Spec
from sgl_prebuilt.runtime.op import declare
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout

#: A block is a whole number of tiles, and a tensor-core tile has at least this many rows.
_BLOCK_MULTIPLE = 16


def moe_grouped_gemm(
    input: Tensor,
    weights: Tensor,
    sorted_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_pad: Tensor,
    block_size: int,
    top_k: int = 1,
    out: Tensor | None = None,
    *,
    weight_scale: Tensor | None = None,
) -> Tensor:
    """`out[pair] = weights[expert of pair] @ input[pair // top_k]`, and zeros for a filtered pair.

    `input` is `[rows, k]`, `weights` `[experts, n, k]` and the result `[rows * top_k, n]`.
    `block_size` is what the ids were aligned to, a multiple of 16. FP8 `weights` need
    `weight_scale`, which has for each expert what `fused_linear` takes.

    Block sizes that are multiples of 64 and 128 use larger tiles. Hopper's kernels need 16-bit
    weights. With many pairs for each expert, they are fastest with blocks of 192.
    """
    if out is None:
        sized = has_rows(input) and has_rows(weights) and weights.dim() == 3 and is_count(top_k)
        out = empty_beside(input, (input.shape[0] * top_k, weights.shape[1]) if sized else (0, 0))
    _moe_grouped_gemm(
        *(input, weights, sorted_ids, expert_ids, num_tokens_post_pad, block_size, top_k),
        *(out, weight_scale),
    )
    return out


def _check(
    input: Layout,
    weights: Layout,
    sorted_ids: Layout,
    expert_ids: Layout,
    total: Layout,
    block_size: int,
    top_k: int,
    out: Layout,
    weight_scale: Layout | None,
) -> None:
    check_weight("weights", weights, input)
    find_scales("weight_scale", weight_scale, weights)
    if block_size <= 0 or block_size % _BLOCK_MULTIPLE:
        raise ValueError(f"block_size must be a multiple of {_BLOCK_MULTIPLE}, got {block_size}")
    if top_k <= 0:
        raise ValueError(f"top_k must be positive, got {top_k}")
    if out.shape != (input.shape[0] * top_k, weights.shape[1]):
        expected = [input.shape[0] * top_k, weights.shape[1]]
        raise ValueError(f"out must have shape {expected}, got {list(out.shape)}")
    blocks = sorted_ids.shape[0] // block_size
    if expert_ids.shape[0] < blocks:
        raise ValueError(
            f"expert_ids must have {blocks} elements or more, got {expert_ids.shape[0]}"
        )
    if total.shape[0] != 1:
        raise ValueError(f"num_tokens_post_pad must have shape [1], got {list(total.shape)}")


def plan_gemm(planner: Planner, product: GroupedProduct, fp8_inputs: bool = False) -> Plan:
    weights, out = product.weights, product.out
    if 0 in out.shape:
        return ()
    if suits_wide_gemm(planner, product):
        return plan_wide_gemm(planner, product)
    if suits_hopper(planner, weights, product.weight_scale, fp8_inputs, product.input, out):
        return plan_hopper_gemm(planner, product)
    _, n, k = weights.shape
    dtype, scales = (
        TYPE_NAMES[out.dtype],
        find_scales("weight_scale", product.weight_scale, weights),
    )
    aligned = fits_vectors(k, weights, product.input, out) and n % 8 == 0 and dtype != "fp32"
    before: Plan = ()
    name, input_scales = "moe_grouped_gemm", None
    if not aligned:
        variant = f"{dtype}_w8a16_general" if scales.layout else f"{dtype}_general"
    elif not scales.layout:
        heights = planner.shipped(name, "TILE_M")
        variant = f"{dtype}_rows{max(rows for rows in heights if product.block_size % rows == 0)}"
    elif product.block_size % 64:
        name, variant = "moe_fp8_gemv", dtype
    elif fp8_inputs:
        before, rounded, input_scales = plan_groups_of_128(planner, product.input)
        product, variant = product._replace(input=rounded), f"{dtype}_w8a8_rows64"
    else:
        variant = f"{dtype}_w8a16_rows64"

    kernel = planner.variant(name, variant)
    arguments = product.launch_arguments() | scales.launch_arguments("weight")
    if name == "moe_fp8_gemv":
        pairs, columns = kernel.constants["kTilePairs"], kernel.constants["kTileColumns"]
    else:
        pairs, columns = kernel.constants["TILE_M"], kernel.constants["TILE_N"]
        arguments["input_scales"] = input_scales
    return (
        *before,
        kernel.launch(
            (product.row_tiles(pairs) * ceil_div(n, columns),),
            weights=weights,
            expert_stride=weights.strides[0],
            weight_stride=weights.strides[1],
            scales_expert_stride=scales.matrix_stride,
            **arguments,
        ),
    )


def _reference(
    input: Tensor,
    weights: Tensor,
    sorted_ids: Tensor,
    expert_ids: Tensor,
    total: Tensor,
    block_size: int,
    top_k: int,
    out: Tensor,
    weight_scale: Tensor | None,
) -> None:
    blocks = min(ceil_div(max(int(total), 0), block_size), len(sorted_ids) // block_size)
    for block, expert in enumerate(expert_ids[:blocks].tolist()):
        pairs = sorted_ids[block * block_size :][:block_size].long()
        pairs = pairs[(pairs >= 0) & (pairs < len(out))]
        if 0 <= expert < len(weights):
            scales = None if weight_scale is None else weight_scale[expert]
            matrix = dequantise(weights[expert], scales)
            out[pairs] = (input[pairs // top_k].float() @ matrix.T).to(out.dtype)
        else:
            out[pairs] = 0


_moe_grouped_gemm = declare(
    moe_grouped_gemm,
    {
        "input": Spec(FLOATS, "rows k"),
        "weights": Spec((*FLOATS, FP8), "experts n k"),
        "weight_scale": SCALES,
        "sorted_ids": Spec(INT32, "slots"),
        "expert_ids": Spec(INT32, "blocks"),
        "num_tokens_post_pad": Spec(INT32, "one"),
        "out": Spec("input", "pairs columns", written=True),
    },
    check=_check,
    plan=lambda planner, *arguments: plan_gemm(planner, GroupedProduct(*arguments)),
    reference=_reference,
)

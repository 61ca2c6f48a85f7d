"""A grouped matrix product over aligned blocks: each tile of pairs uses one expert's weights."""

import triton
import triton.language as tl
from pdl import await_predecessor


@triton.jit
def moe_grouped_gemm(
    out: tl.tensor,
    input: tl.tensor,
    weights: tl.tensor,
    sorted_ids: tl.tensor,
    expert_ids: tl.tensor,
    total: tl.tensor,
    out_stride: tl.tensor,
    input_stride: tl.tensor,
    expert_stride: tl.tensor,
    weight_stride: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    pairs: tl.tensor,
    pairs_per_row: tl.tensor,
    experts: tl.tensor,
    block_size: tl.tensor,
    weight_scales: tl.tensor,
    scales_expert_stride: tl.tensor,
    weight_row_stride: tl.tensor,
    weight_group_stride: tl.tensor,
    weight_row_shift: tl.tensor,
    input_scales: tl.tensor,
    WIDENS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # Columns vary fastest, so that the tiles of one expert run together and share the L2 cache.
    column_tiles = tl.cdiv(n, TILE_N)
    first_slot = tl.program_id(0) // column_tiles * TILE_M
    columns = tl.program_id(0) % column_tiles * TILE_N + tl.arange(0, TILE_N)
    depth = tl.arange(0, TILE_K)

    await_predecessor(PDL)
    used = tl.load(total)
    expert = tl.load(expert_ids + first_slot // block_size).to(tl.int64)
    pair = tl.load(sorted_ids + first_slot + tl.arange(0, TILE_M))
    if first_slot >= used:
        return
    real = ((pair >= 0) & (pair < pairs))[:, None]
    in_width = (columns < n)[None, :]
    rows = input + (pair // pairs_per_row).to(tl.int64)[:, None] * input_stride + depth[None, :]
    matrix = (
        weights
        + expert * expert_stride
        + columns.to(tl.int64)[None, :] * weight_stride
        + depth[:, None]
    )

    # A block of filtered pairs skips the loop, and so gives zeros.
    steps = tl.where((expert >= 0) & (expert < experts), tl.cdiv(k, TILE_K), 0)
    # FP8 weights for 16-bit inputs are widened in registers, where only a product's left operand
    # can be. So that product is computed transposed. With FP8, TILE_K columns share a scale.
    products = tl.zeros((TILE_N, TILE_M) if WIDENS else (TILE_M, TILE_N), tl.float32)
    row_scales = input_scales + (pair // pairs_per_row).to(tl.int64)[:, None] * tl.cdiv(k, TILE_K)
    scales = weight_scales + expert * scales_expert_stride
    scales += (columns >> weight_row_shift) * weight_row_stride
    for step in range(steps):
        in_depth = depth < k - step * TILE_K
        a = tl.load(rows, real & in_depth[None, :], other=0.0)
        b = tl.load(matrix, in_width & in_depth[:, None], other=0.0)
        if WIDENS:
            scale = tl.load(scales + step * weight_group_stride, columns < n, other=0.0)
            products += tl.dot(b.T.to(a.dtype), a.T, input_precision="ieee") * scale[:, None]
        elif a.dtype.is_fp8():
            scale = tl.load(scales + step * weight_group_stride, columns < n, other=0.0)
            products += tl.dot(a, b) * tl.load(row_scales + step, real, other=0.0) * scale[None, :]
        else:
            products = tl.dot(a, b, products, input_precision="ieee")
        rows += TILE_K
        matrix += TILE_K
    if WIDENS:
        products = products.T
    tl.store(
        out + pair.to(tl.int64)[:, None] * out_stride + columns[None, :], products, real & in_width
    )

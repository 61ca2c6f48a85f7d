"""`(a * a's scales) @ (b * b's scales).T + bias`, where both matrices are FP8."""

import triton
import triton.language as tl
from pdl import await_predecessor


@triton.jit
def fp8_gemm(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    out_stride: tl.tensor,
    a_row_stride: tl.tensor,
    a_group_stride: tl.tensor,
    b_row_stride: tl.tensor,
    b_group_stride: tl.tensor,
    a_row_shift: tl.tensor,
    b_row_shift: tl.tensor,
    has_bias: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    GROUP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row_tiles = tl.cdiv(m, TILE_M)
    rows = (tl.program_id(0) % row_tiles * TILE_M + tl.arange(0, TILE_M)).to(tl.int64)
    columns = (tl.program_id(0) // row_tiles * TILE_N + tl.arange(0, TILE_N)).to(tl.int64)
    depth = tl.arange(0, GROUP)
    in_height, in_width = rows < m, columns < n
    left = a + rows[:, None] * a_stride + depth[None, :]
    right = b + columns[None, :] * b_stride + depth[:, None]
    of_a = a_scales + (rows >> a_row_shift) * a_row_stride
    of_b = b_scales + (columns >> b_row_shift) * b_row_stride

    await_predecessor(PDL)
    totals = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(tl.cdiv(k, GROUP)):
        in_depth = depth < k - step * GROUP
        sums = tl.dot(
            tl.load(left + step * GROUP, in_height[:, None] & in_depth[None, :], other=0.0),
            tl.load(right + step * GROUP, in_width[None, :] & in_depth[:, None], other=0.0),
        )
        sums *= tl.load(of_a + step * a_group_stride, in_height, other=0.0)[:, None]
        totals += sums * tl.load(of_b + step * b_group_stride, in_width, other=0.0)[None, :]
    totals += tl.load(bias + columns, columns < n * has_bias, other=0.0)[None, :]
    tl.store(
        out + rows[:, None] * out_stride + columns[None, :],
        totals,
        in_height[:, None] & in_width[None, :],
    )

"""The product of two FP8 matrices with their scales."""

import torch
from torch import Tensor

from sgl_prebuilt.ops.common.fp8_scales import BLOCK, FP8, SCALES, Scales, dequantise, find_scales
from sgl_prebuilt.ops.common.rows import ceil_div, empty_beside, fits_vectors, has_rows
from sgl_prebuilt.ops.gemm.dense_product import DenseProduct
from sgl_prebuilt.ops.gemm.hopper_products import plan_on_hopper
from sgl_prebuilt.runtime.contract import FLOATS, Spec
from sgl_prebuilt.runtime.op import declare
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout

_MAX_SIZE, _MAX_RESULT = 2**30, 2**40  # these leave room in the kernels' 32-bit arithmetic


def fp8_scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scales_a: Tensor,
    scales_b: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    """`(mat_a * scales_a) @ (mat_b * scales_b) + bias`, for `[m, k]` and column-major `[k, n]`.

    `scales_a` has one scale, `m`, or `[m, k / 128]`. `scales_b` has one, `n`, or
    `[k / 128, n / 128]`.

    `bias` has the type `out_dtype`. The fast kernels need `k` to be a multiple of 16, and `n` of 8.
    Tensor cores add FP8 products with only about 13 bits, so each 128 are added to an fp32 total.
    """
    if out_dtype not in FLOATS:
        floats = " or ".join(map(str, FLOATS))
        raise TypeError(f"fp8_scaled_mm: out_dtype must be {floats}, got {out_dtype}")
    sized = has_rows(mat_a) and has_rows(mat_b)
    out: Tensor = empty_beside(mat_a, (len(mat_a), mat_b.shape[-1]) if sized else (0, 0), out_dtype)
    _fp8_scaled_mm(mat_a, mat_b, scales_a, scales_b, bias, out)
    return out


def _transposed(layout: Layout) -> Layout:
    return layout._replace(shape=layout.shape[::-1], strides=layout.strides[::-1])


def _scales(a: Layout, b: Layout, of_a: Layout, of_b: Layout) -> tuple[Scales, Scales]:
    k, n = b.shape
    blocks = ceil_div(k, BLOCK), ceil_div(n, BLOCK)
    if of_b.shape not in ((), (1,), (1, 1), (n,), (n, 1), (1, n), blocks):
        raise ValueError(
            f"scales_b must have shape [1], [{n}], [{n}, 1], [1, {n}] or {list(blocks)}, "
            f"got {list(of_b.shape)}"
        )
    if of_b.shape == blocks == (n, 1) != (1, 1):
        raise ValueError(
            f"scales_b of shape [{n}, 1] could be for each column or for each block; "
            f"give a column's scales as [{n}]"
        )
    by_row = of_b if of_b.shape == (n, 1) else _transposed(of_b)
    return find_scales("scales_a", of_a, a, 1), find_scales("scales_b", by_row, _transposed(b))


def _check(a: Layout, b: Layout, of_a: Layout, of_b: Layout, *_: object) -> None:
    (m, k), n = a.shape, b.shape[1]
    if not k or max(m, n, k) > _MAX_SIZE or m * n > _MAX_RESULT:
        raise ValueError(
            f"mat_a needs a column, no size may exceed {_MAX_SIZE}, and the result may have "
            f"{_MAX_RESULT} elements; got {[m, k]} and {[k, n]}"
        )
    if b.strides[0] != 1 and k > 1 and n:
        raise ValueError(f"mat_b must be column-major, as weight.T is; got strides {b.strides}")
    _scales(a, b, of_a, of_b)


def _plan(
    planner: Planner,
    a: Layout,
    b: Layout,
    scales_a: Layout,
    scales_b: Layout,
    bias: Layout | None,
    out: Layout,
) -> Plan:
    if 0 in out.shape:
        return ()
    of_a, of_b = _scales(a, b, scales_a, scales_b)
    (m, k), n, b = a.shape, b.shape[1], _transposed(b)
    if plan := plan_on_hopper(planner, DenseProduct(a, b, out, bias, of_b, of_a)):
        return plan
    aligned = fits_vectors(k, a, b, out) and n % 8 == out.strides[0] % 8 == 0
    kernel = planner.variant(
        "fp8_gemm", f"{TYPE_NAMES[out.dtype]}_{'vector' if aligned else 'general'}"
    )
    return (
        kernel.launch(
            (ceil_div(m, kernel.constants["TILE_M"]) * ceil_div(n, kernel.constants["TILE_N"]),),
            a=a,
            b=b,
            a_stride=a.strides[0],
            b_stride=b.strides[0],
            has_bias=bias is not None,
            bias=bias,
            out=out,
            out_stride=out.strides[0],
            m=m,
            n=n,
            k=k,
            **of_a.launch_arguments("a"),
            **of_b.launch_arguments("b"),
        ),
    )


def _reference(
    a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    by_row = of_b if of_b.shape == (b.shape[1], 1) else of_b.t()
    product = dequantise(a, of_a) @ dequantise(b.T, by_row).T
    out.copy_(product if bias is None else product + bias)


_fp8_scaled_mm = declare(
    fp8_scaled_mm,
    {
        "mat_a": Spec((FP8,), "m k"),
        "mat_b": Spec((FP8,), "k n", strided=True),
        "scales_a": SCALES,
        "scales_b": SCALES,
        "out": Spec(FLOATS, "m n", written=True),
        "bias": Spec("out", "n"),
    },
    check=_check,
    plan=_plan,
    reference=_reference,
)

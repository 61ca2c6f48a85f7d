from collections.abc import Iterator

from sgl_prebuilt.build import CudaKernel, Target, Variant

SHAPES = [
    (dtype, shape, vec, aligned)
    for dtype, widest in {"bf16": 8, "fp16": 8, "fp32": 4}.items()
    for shape, vec, aligned in (("vector", widest, "% 16"), ("general", 1, ""))
]


def residual_variants(target: Target) -> Iterator[Variant]:
    for dtype, shape, vec, aligned in SHAPES:
        pointer = f"{dtype} {aligned}"
        yield Variant(
            f"{dtype}_{shape}",
            f"""out: *{pointer}, x: *const {pointer}, gate: *const {pointer},
                update: *const {pointer}, x_batch_stride: i64, x_row_stride: i64, gate_stride: i64,
                update_batch_stride: i64, update_row_stride: i64, rows_per_batch: i64, size: i64,
                width: i32""",
            {"T": dtype, "kVec": vec},
            pdl=target.has_pdl,
        )


def silu_variants(target: Target) -> Iterator[Variant]:
    for dtype, shape, vec, aligned in SHAPES:
        pointer = f"{dtype} {aligned}"
        for form in ("plain", "gated"):
            yield Variant(
                f"{dtype}_{form}_{shape}",
                f"""out: *{pointer}, x: *const {pointer}, bias: *const {pointer}, row_stride: i64,
                    size: i64, width: i32""",
                {"T": dtype, "kVec": vec, "kGated": form == "gated"},
                pdl=target.has_pdl,
            )


KERNELS = [
    CudaKernel("gated_residual", "pointwise.cuh", residual_variants, fuse_multiply_add=False),
    CudaKernel("bias_silu", "pointwise.cuh", silu_variants, fuse_multiply_add=False),
]

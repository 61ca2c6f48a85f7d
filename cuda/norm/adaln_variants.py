from collections.abc import Iterator

from sgl_prebuilt.build import CudaKernel, Target, Variant

#: The bytes in a vector of four.
VECTOR_BYTES = {"bf16": 8, "fp16": 8, "fp32": 16}


def variants(target: Target) -> Iterator[Variant]:
    for dtype, size in VECTOR_BYTES.items():
        for rounds in (0, 1, 2, 3, 4, 5, 6, 8, 12, 16):
            pointer = f"{dtype} % {size}" if rounds else dtype
            yield Variant(
                f"{dtype}_rounds{rounds}" if rounds else f"{dtype}_general",
                f"""out: *{pointer}, x: *const {pointer}, scale: *const {pointer},
                    shift: *const {pointer}, out_batch_stride: i64, out_row_stride: i64,
                    x_batch_stride: i64, x_row_stride: i64, scale_stride: i64, shift_stride: i64,
                    rows_per_batch: i32, width: i32, eps: fp32""",
                {"T": dtype, "kRounds": rounds},
                threads=128,
                pdl=target.has_pdl,
            )


KERNELS = [CudaKernel("adaln", "adaln.cuh", variants, fuse_multiply_add=False)]

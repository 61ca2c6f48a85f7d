from collections.abc import Iterator

from sgl_prebuilt.build import CudaKernel, Target, Variant

THREADS = 64


def variants(target: Target) -> Iterator[Variant]:
    for dtype in ("bf16", "fp16", "fp32"):
        yield Variant(
            dtype,
            f"""out: *{dtype} % 16, weight: *const u8 % 16, weight_stride: i64, rows: i32,
                width: i32,
                group_scales: *const {dtype}, group_zeros: *const {dtype}, group_stride: i64,
                group_inverse: u32, is_by_word: i32, is_mxfp4: i32""",
            {"T": dtype, "kRows": 8, "kThreads": THREADS},
            threads=THREADS,
            pdl=target.has_pdl,
        )


KERNELS = [CudaKernel("unpack_weights", "unpack_weights.cuh", variants, fuse_multiply_add=False)]

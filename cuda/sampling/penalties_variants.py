from collections.abc import Iterator

from sgl_prebuilt.build import CudaKernel, Target, Variant

THREADS = 256


def variants(target: Target) -> Iterator[Variant]:
    for dtype in ("bf16", "fp16", "fp32"):
        yield Variant(
            dtype,
            f"""out: *fp32, logits: *const {dtype}, settings: *const fp32, starts: *const i32,
                tokens: *const i32, counts: *const i32, biases: *const fp32,
                last_tokens: *const i32, out_stride: i64, row_stride: i64, settings_stride: i64,
                vocabulary: i32, entries: i32""",
            {"T": dtype, "kColumns": 4096, "kThreads": THREADS},
            threads=THREADS,
            pdl=target.has_pdl,
        )


KERNELS = [CudaKernel("penalties", "penalties.cuh", variants, fuse_multiply_add=False)]

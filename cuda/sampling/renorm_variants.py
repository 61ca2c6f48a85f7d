from collections.abc import Iterator

from sgl_prebuilt.build import CudaKernel, Target, Variant

THREADS = 1024


def variants(target: Target) -> Iterator[Variant]:
    # Probabilities are nearly always fp32, so only that has a vector variant.
    for dtype, vec in (("fp32", 4), ("fp32", 1), ("bf16", 1), ("fp16", 1)):
        aligned = "% 16" if vec > 1 else ""
        yield Variant(
            f"{dtype}_{'vector' if vec > 1 else 'general'}",
            f"""out: *fp32 {aligned}, probs: *const {dtype} {aligned}, limits: *const void,
                limits_are_int64: i32, by_count: i32, k: i64, p: fp32, out_stride: i64,
                row_stride: i64, vocabulary: i32""",
            {"T": dtype, "kVec": vec, "kThreads": THREADS, "kMassBits": 31},
            threads=THREADS,
            pdl=target.has_pdl,
        )


KERNELS = [CudaKernel("renorm", "renorm.cuh", variants, fuse_multiply_add=False)]

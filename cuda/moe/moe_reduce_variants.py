from collections.abc import Iterator

from sgl_prebuilt.build import CudaKernel, Target, Variant

THREADS = 128


def variants(target: Target) -> Iterator[Variant]:
    for dtype, widest in {"bf16": 8, "fp16": 8, "fp32": 4}.items():
        for shape, vec, aligned in (("vector", widest, "% 16"), ("general", 1, "")):
            yield Variant(
                f"{dtype}_{shape}",
                f"""out: *{dtype} {aligned}, input: *const {dtype} {aligned},
                    residual: *const {dtype} {aligned}, out_stride: i64, residual_stride: i64,
                    token_stride: i64, slot_stride: i64, top_k: i32, width: i32, scale: fp32""",
                {"T": dtype, "kVec": vec, "kThreads": THREADS},
                threads=THREADS,
                pdl=target.has_pdl,
            )


KERNELS = [CudaKernel("moe_sum", "moe_reduce.cuh", variants, fuse_multiply_add=False)]

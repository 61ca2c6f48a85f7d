from collections.abc import Iterator

from sgl_prebuilt.build import CudaKernel, Target, Variant

THREADS = 128
#: The elements in a vector, and the threads that share a row.
SHAPES = {"narrow": (8, 32), "wide": (8, THREADS), "general": (1, THREADS)}


def variants(target: Target) -> Iterator[Variant]:
    for dtype in ("bf16", "fp16", "fp32"):
        for shape, (vec, lanes) in SHAPES.items():
            writes, reads = ("% 8", "% 16") if vec > 1 else ("", "")
            yield Variant(
                f"{dtype}_{shape}",
                f"""out: *fp8e4nv {writes}, scales: *fp32, input: *const {dtype} {reads}, rows: i64,
                    out_stride: i64, scale_stride: i64, input_stride: i64, width: i32""",
                {"T": dtype, "kVec": vec, "kLanes": lanes, "kThreads": THREADS},
                threads=THREADS,
                pdl=target.has_pdl,
            )


KERNELS = [CudaKernel("quant_fp8", "quant_fp8.cuh", variants, fuse_multiply_add=False)]

from collections.abc import Iterator

from sgl_prebuilt.build import CudaKernel, Target, Variant

VECTOR = {"bf16": 8, "fp16": 8, "fp32": 4}
THREADS = 1024


def variants(target: Target) -> Iterator[Variant]:
    for dtype, widest in VECTOR.items():
        for shape, vec in {"vector": widest, "general": 1}.items():
            yield Variant(
                f"{dtype}_{shape}",
                f"""tokens: *i32, invalid: *i32,
                    logits: *const {dtype} {"% 16" if vec > 1 else ""},
                    temperatures: *const fp32, seeds: *const i64, offsets: *const void,
                    top_ks: *const i32, top_ps: *const fp32, min_ps: *const fp32,
                    offsets_are_int64: i32, row_stride: i64, vocabulary: i32""",
                {
                    "T": dtype,
                    "kVec": vec,
                    "kThreads": THREADS,
                    "kMassBits": 31,
                    "kGreedyBelowMillionths": 1,
                },
                threads=THREADS,
                pdl=target.has_pdl,
            )


KERNELS = [CudaKernel("sampling", "sampling.cuh", variants, fuse_multiply_add=True)]

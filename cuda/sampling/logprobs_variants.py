from collections.abc import Iterator

from sgl_prebuilt.build import CudaKernel, Target, Variant

VECTOR = {"bf16": 8, "fp16": 8, "fp32": 4}
THREADS = 1024


def variants(target: Target) -> Iterator[Variant]:
    for dtype, widest in VECTOR.items():
        for shape, vec in {"vector": widest, "general": 1}.items():
            yield Variant(
                f"{dtype}_{shape}",
                f"""out: *fp32, top_ids: *i32, logits: *const {dtype} {"% 16" if vec > 1 else ""},
                    tokens: *const i32, out_stride: i64, ids_stride: i64, row_stride: i64,
                    vocabulary: i32, top: i32""",
                {"T": dtype, "kVec": vec, "kThreads": THREADS},
                threads=THREADS,
                pdl=target.has_pdl,
            )


KERNELS = [CudaKernel("logprobs", "logprobs.cuh", variants, fuse_multiply_add=False)]

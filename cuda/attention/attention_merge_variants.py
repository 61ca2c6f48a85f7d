from collections.abc import Iterator

from sgl_prebuilt.build import CudaKernel, Target, Variant

THREADS = 128


def variants(target: Target) -> Iterator[Variant]:
    for dtype in ("bf16", "fp16", "fp32"):
        yield Variant(
            dtype,
            f"""out: *{dtype}, parts: *fp32 % 16, log_masses: *fp32, split_tokens: *const i32 % 16,
                count: *const i32, out_token_stride: i64, out_head_stride: i64, capacity: i32,
                heads: i32, head_dim: i32, way_bits: i32, out_is_aligned: i32""",
            {"T": dtype, "kMaxSplits": 64, "kMaxWays": 8, "kThreads": THREADS},
            threads=THREADS,
            pdl=target.has_pdl,
        )


KERNELS = [
    CudaKernel("decode_attention_merge", "attention_merge.cuh", variants, fuse_multiply_add=True)
]

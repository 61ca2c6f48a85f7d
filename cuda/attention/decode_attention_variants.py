from collections.abc import Iterator

from sgl_prebuilt.build import CudaKernel, Target, Variant

DTYPES = ("bf16", "fp16", "fp32")
MERGE_THREADS = 64
MAX_SPLITS = 64


def shapes(target: Target, dtype: str) -> Iterator[tuple[str, int, int, int]]:
    """(name, head size, warps, shared bytes of a warp). A wide block is for small batches."""
    for dim in () if dtype == "fp32" else (64, 128, 256):
        stages = 4 * 16 * (2 * dim + 16)
        fitting = max(warps for warps in (2, 4, 8, 16) if warps * stages <= target.max_shared)
        yield f"dim{dim}", dim, min(fitting, 8 if dim == 64 else 4), stages
        yield f"dim{dim}_wide", dim, fitting, stages
    yield "general", 256, 4, 4 * 8 * (2 + 256 + 4)


def attention(target: Target) -> Iterator[Variant]:
    for dtype in DTYPES:
        for shape, dim, warps, warp_bytes in shapes(target, dtype):
            aligned = "" if shape == "general" else "% 16"
            # Ask for over a third of the shared memory, to limit an SM to two blocks. With PDL,
            # blocks go to whichever SM has room first, so some SMs could otherwise get more than
            # others, and the kernel would wait for the busiest.
            shared = max(warps * warp_bytes, target.max_shared // 3 + 1024)
            token_bytes = 10 * (dim + 8) * (4 if dtype == "fp32" else 2)  # DecodeToken
            resident = 2 if 2 * (shared + token_bytes + 1024) <= target.max_shared else 1
            yield Variant(
                f"{dtype}_{shape}",
                f"""out: *{dtype}, parts: *fp32, log_masses: *fp32, query: *const {dtype} {aligned},
                    key_cache: *{dtype} {aligned}, value_cache: *{dtype} {aligned},
                    page_table: *const i32, seq_lens: *const i32, cos_sin: *const fp32,
                    query_gains: *const {dtype}, key_gains: *const {dtype}, out_batch_stride: i64,
                    out_head_stride: i64, query_batch_stride: i64, query_head_stride: i64,
                    page_stride: i64, token_stride: i64, head_stride: i64, table_stride: i64,
                    cos_sin_stride: i64, cached_positions: i64, pages: i32, page_size: i32,
                    max_length: i32, query_heads: i32, group: i32, head_dim: i32, takes_qkv: i32,
                    eps: fp32, scale: fp32""",
                {
                    "T": dtype,
                    "kDim": dim,
                    "kTensorCores": shape != "general",
                    "kHeadsPerBlock": 8,
                    "kMinChunk": 2 * 16 * warps,  # both stages of every warp
                    "kThreads": 32 * warps,
                    "kResidentBlocks": resident,
                },
                threads=32 * warps,
                dynamic_shared=shared,
                pdl=target.has_pdl,
            )


def merge(target: Target) -> Iterator[Variant]:
    for dtype in DTYPES:
        yield Variant(
            dtype,
            f"""out: *{dtype}, parts: *const fp32, log_masses: *const fp32, seq_lens: *const i32,
                out_batch_stride: i64, out_head_stride: i64, max_length: i32, splits: i32,
                head_dim: i32, min_chunk: i32""",
            {"T": dtype, "kMaxSplits": MAX_SPLITS, "kThreads": MERGE_THREADS},
            threads=MERGE_THREADS,
            pdl=target.has_pdl,
        )


KERNELS = [
    CudaKernel("decode_attention", "decode_attention.cuh", attention, fuse_multiply_add=True),
    CudaKernel("decode_attention_merge", "decode_attention.cuh", merge, fuse_multiply_add=True),
]

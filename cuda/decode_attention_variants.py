from collections.abc import Iterator

from sgl_prebuilt.build import CudaKernel, Target, Variant

DTYPES = ("bf16", "fp16", "fp32")
THREADS = 128
MIN_CHUNK = 128
MAX_SPLITS = 64
#: By head size, the blocks whose registers fit on one multiprocessor.
RESIDENT_BLOCKS = {64: 4, 128: 3, 256: 2}


def attention(target: Target) -> Iterator[Variant]:
    for dtype in DTYPES:
        shapes = {} if dtype == "fp32" else {f"dim{dim}": dim for dim in (64, 128, 256)}
        for shape, dim in {**shapes, "general": 256}.items():
            operand = f"*const {dtype}" if shape == "general" else f"*const {dtype} % 16"
            yield Variant(
                f"{dtype}_{shape}",
                f"""out: *{dtype}, parts: *fp32, log_masses: *fp32, query: {operand},
                    key_cache: {operand}, value_cache: {operand}, page_table: *const i32,
                    seq_lens: *const i32, out_batch_stride: i64, out_head_stride: i64,
                    query_batch_stride: i64, query_head_stride: i64, page_stride: i64,
                    token_stride: i64, head_stride: i64, table_stride: i64, pages: i32,
                    page_size: i32, max_length: i32, query_heads: i32, group: i32, head_dim: i32,
                    scale: fp32""",
                {
                    "T": dtype,
                    "kDim": dim,
                    "kTensorCores": shape != "general",
                    "kHeadsPerBlock": 8,
                    "kMinChunk": MIN_CHUNK,
                    "kThreads": THREADS,
                    "kResidentBlocks": RESIDENT_BLOCKS[dim],
                },
                threads=THREADS,
                pdl=target.has_pdl,
            )


def merge(target: Target) -> Iterator[Variant]:
    for dtype in DTYPES:
        yield Variant(
            dtype,
            f"""out: *{dtype}, parts: *const fp32, log_masses: *const fp32, seq_lens: *const i32,
                out_batch_stride: i64, out_head_stride: i64, max_length: i32, splits: i32,
                head_dim: i32""",
            {"T": dtype, "kMinChunk": MIN_CHUNK, "kMaxSplits": MAX_SPLITS, "kThreads": THREADS},
            threads=THREADS,
            pdl=target.has_pdl,
        )


KERNELS = [
    CudaKernel("decode_attention", "decode_attention.cuh", attention, fuse_multiply_add=True),
    CudaKernel("decode_attention_merge", "decode_attention.cuh", merge, fuse_multiply_add=True),
]

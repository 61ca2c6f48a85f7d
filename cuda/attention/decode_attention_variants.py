from collections.abc import Iterator

from sgl_prebuilt.build import CudaKernel, Target, Variant

DTYPES = ("bf16", "fp16", "fp32")
#: The most registers, by head size and kind. They leave room on an SM for other blocks.
REGISTERS = {
    "dim64_small": 128,
    "dim64": 120,
    "dim64_wide": 96,
    "dim128_small": 168,
    "dim128": 160,
    "dim128_wide": 128,
}


def shapes(target: Target, dtype: str) -> Iterator[tuple[str, int, int, int, int]]:
    """(name, head size, query heads, warps, a warp's shared bytes).

    A wide block is for small batches, and a small one for many short sequences.
    """
    for dim in () if dtype == "fp32" else (64, 128, 256):
        stages = 4 * 16 * 2 * dim
        fitting = max(warps for warps in (2, 4, 8, 16) if warps * stages < target.max_shared - 8192)
        yield f"dim{dim}", dim, 8, min(fitting, 512 // dim), stages
        yield f"dim{dim}_wide", dim, 8, fitting, stages
        if dim < 256:
            yield f"dim{dim}_small", dim, 8, 2, stages
        if dim == 128:
            yield f"dim{dim}_heads16", dim, 16, 4, stages
    yield "general", 256, 8, 4, 4 * 8 * (2 + 256 + 4)


def variants(target: Target) -> Iterator[Variant]:
    for dtype in DTYPES:
        for shape, dim, heads, warps, warp_bytes in shapes(target, dtype):
            aligned = "" if shape == "general" else "% 16"
            shared, most_resident = warps * warp_bytes, 8
            if not shape.endswith("small"):
                # Ask for over a third of the shared memory, to limit an SM to two blocks. With PDL,
                # blocks go to whichever SM has room first, so some SMs could otherwise get more
                # than others, and the kernel would wait for the busiest.
                shared, most_resident = max(shared, target.max_shared // 3 + 1024), 2
            token_bytes = (2 + heads) * (dim + 8) * (4 if dtype == "fp32" else 2)  # DecodeToken
            resident = min(
                max(target.max_shared // (shared + token_bytes + 1024), 1), most_resident
            )
            yield Variant(
                f"{dtype}_{shape}",
                f"""out: *{dtype}, parts: *fp32, log_masses: *fp32, split_tokens: *i32 % 16,
                    query: *const {dtype} {aligned}, key_cache: *{dtype} {aligned},
                    value_cache: *{dtype} {aligned}, page_stride: i64, token_stride: i64,
                    head_stride: i64, pages: i64, page_size: i32,
                    page_inverse: u32, page_bits: i32, page_table: *const i32,
                    seq_lens: *const i32, table_stride: i64, max_length: i32, batch: i32,
                    window: i32, query_starts: *const i32, tokens: i32, sinks: *const fp32,
                    cos_sin: *const fp32, query_gains: *const {dtype}, key_gains: *const {dtype},
                    out_batch_stride: i64, out_head_stride: i64, query_batch_stride: i64,
                    query_head_stride: i64, cos_sin_stride: i64, cached_positions: i64,
                    kv_heads: i32, group: i32, head_dim: i32, even_splits: i32, runs: i32,
                    long_share: i32, out_is_aligned: i32, takes_qkv: i32, streams_cache: i32,
                    eps: fp32, scale: fp32""",
                {
                    "T": dtype,
                    "kDim": dim,
                    "kTensorCores": shape != "general",
                    "kHeadsPerBlock": heads,
                    "kMinChunk": 2 * 16 * warps,  # both stages of every warp
                    "kThreads": 32 * warps,
                    "kResidentBlocks": resident,
                    "kRegisters": REGISTERS.get(shape, 255),
                    "kIsWide": shape.endswith("wide"),
                },
                threads=32 * warps,
                dynamic_shared=shared,
                pdl=target.has_pdl,
            )


KERNELS = [CudaKernel("decode_attention", "decode_attention.cuh", variants, fuse_multiply_add=True)]

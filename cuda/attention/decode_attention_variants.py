from collections.abc import Iterator
from functools import partial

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


def shapes(target: Target, dtype: str) -> Iterator[tuple[str, int, int, int]]:
    """(name, head size, query heads, warps).

    A wide block is for small batches, and a small one for many short sequences.
    """
    for dim in () if dtype == "fp32" else (64, 128, 256):
        stages = 4 * 16 * 2 * dim
        fitting = max(warps for warps in (2, 4, 8, 16) if warps * stages < target.max_shared - 8192)
        yield f"dim{dim}", dim, 8, min(fitting, 512 // dim)
        yield f"dim{dim}_wide", dim, 8, fitting
        if dim < 256:
            yield f"dim{dim}_small", dim, 8, 2
        if dim == 128:
            yield f"dim{dim}_heads16", dim, 16, 4
    yield "general", 256, 8, 4


def warp_bytes(shape: str, dim: int, heads: int, fp8: bool) -> int:
    """A warp's stages, or else its WarpSoftmax, which takes their place."""
    stages, softmax = 4 * 16 * (1 if fp8 else 2) * dim, 4 * heads * (2 + dim + 4)
    return max(stages * (shape != "general"), softmax + -softmax % 256)


def variants(fp8: bool, target: Target) -> Iterator[Variant]:
    for dtype in DTYPES:
        element = "fp8e4nv" if fp8 else dtype
        for shape, dim, heads, warps in shapes(target, dtype):
            aligned = "" if shape == "general" else "% 16"
            shared, most_resident = warps * warp_bytes(shape, dim, heads, fp8), 8
            if not shape.endswith("small"):
                # Ask for enough shared memory to limit an SM to so many blocks. With PDL, blocks go
                # to whichever SM has room first, so some SMs could otherwise get more than others,
                # and the kernel would wait for the busiest. An FP8 block has fewer bytes in flight.
                most_resident = 3 if fp8 and shape in ("dim128", "dim256") else 2
                if fp8 and shape.endswith("wide"):
                    most_resident = 1
                shared = max(shared, target.max_shared // (most_resident + 1) + 1024)
            token_bytes = (2 + heads) * (dim + 8) * (4 if dtype == "fp32" else 2)  # DecodeToken
            resident = min(
                max(target.max_shared // (shared + token_bytes + 1024), 1), most_resident
            )
            yield Variant(
                f"{dtype}_{shape}",
                f"""out: *{dtype}, parts: *fp32, log_masses: *fp32, split_tokens: *i32 % 16,
                    query: *const {dtype} {aligned}, key_cache: *{element} {aligned},
                    value_cache: *{element} {aligned}, page_stride: i64, token_stride: i64,
                    head_stride: i64, pages: i64, page_size: i32,
                    page_inverse: u32, page_bits: i32, page_table: *const i32,
                    seq_lens: *const i32, table_stride: i64, max_length: i32, batch: i32,
                    window: i32, query_starts: *const i32, tokens: i32, sinks: *const fp32,
                    cos_sin: *const fp32, query_gains: *const {dtype}, key_gains: *const {dtype},
                    out_batch_stride: i64, out_head_stride: i64, query_batch_stride: i64,
                    query_head_stride: i64, cos_sin_stride: i64, cached_positions: i64,
                    kv_heads: i32, group: i32, head_dim: i32, even_splits: i32, runs: i32,
                    long_share: i32, out_is_aligned: i32, takes_qkv: i32, streams_cache: i32,
                    eps: fp32, gain_offset: fp32, scale: fp32, key_scale: fp32,
                    value_scale: fp32""",
                {
                    "T": dtype,
                    "Element": element,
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


KERNELS = [
    CudaKernel(
        name,
        "decode_attention.cuh",
        partial(variants, fp8),
        fuse_multiply_add=True,
        defines={"decode_attention": name},
    )
    for name, fp8 in (("decode_attention", False), ("decode_attention_fp8", True))
]

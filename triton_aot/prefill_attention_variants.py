from collections.abc import Iterator

from sgl_prebuilt.build import Target, TritonKernel, Variant

#: (head size, query tile, key tile, threads, stages)
SHAPES = {
    "dim64": (64, 64, 128, 128, 2),
    "dim128": (128, 64, 64, 128, 3),
    "general": (256, 16, 16, 256, 1),
}


def variants(target: Target) -> Iterator[Variant]:
    # The other targets have less shared memory, and also keep more of a tile in registers.
    roomy = target.max_shared > 200_000
    for dtype in ("bf16", "fp16", "fp32"):
        for shape, (dim, tile_q, tile_kv, threads, stages) in SHAPES.items():
            general = shape == "general"
            if dtype == "fp32" and not general:
                continue
            data, size = (f"*{dtype}", "") if general else (f"*{dtype} % 16", "% 8")
            yield Variant(
                f"{dtype}_{shape}",
                f"""out: {data}, query: {data}, key_cache: {data}, value_cache: {data},
                    page_table: *i32, seq_lens: *i32, query_starts: *i32, sinks: *fp32,
                    out_token_stride: i64 {size}, out_head_stride: i64 {size},
                    query_token_stride: i64 {size}, query_head_stride: i64 {size},
                    page_stride: i64 {size}, token_stride: i64 {size}, head_stride: i64 {size},
                    table_stride: i64, head_dim: i32 {size}, pages: i32, page_size: i32,
                    page_inverse: u32, page_bits: i32, max_length: i32, tokens: i32, batch: i32,
                    window: i32, has_sinks: i32, heads: i32, group: i32, scale: fp32""",
                {
                    "DIM": dim,
                    "TILE_Q": tile_q,
                    "TILE_KV": tile_kv if roomy else min(tile_kv, 32),
                    "PDL": target.has_pdl,
                },
                threads=threads,
                stages=stages if roomy else min(stages, 2),
                pdl=target.has_pdl,
            )


KERNELS = [
    TritonKernel("prefill_attention", "prefill_attention.py", variants, fuse_multiply_add=True)
]

from collections.abc import Iterator

from sgl_prebuilt.build import CudaKernel, Target, Variant

THREADS = 128


def variants(target: Target) -> Iterator[Variant]:
    for size in (16, 4, 2):
        yield Variant(
            f"bytes{size}",
            f"""key: *const void % {size}, value: *const void % {size},
                key_cache: *void % {size}, value_cache: *void % {size}, page_stride: i64,
                token_stride: i64, head_stride: i64, pages: i64, page_size: i32,
                page_inverse: u32, page_bits: i32,
                slots: *const void, slots_are_int64: i32, key_token_stride: i64,
                key_head_stride: i64, value_token_stride: i64, value_head_stride: i64,
                heads: i32, head_words: i32""",
            {"kBytes": size, "kThreads": THREADS},
            threads=THREADS,
            pdl=target.has_pdl,
        )


KERNELS = [CudaKernel("kv_store", "kv_store.cuh", variants, fuse_multiply_add=False)]

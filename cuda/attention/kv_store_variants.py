from collections.abc import Iterator

from sgl_prebuilt.build import CudaKernel, Target, Variant

THREADS = 128
#: (the given type, the cache's, the elements in a word, a given word's bytes)
WORDS = {
    "bytes16": ("u32", "u32", 4, 16),
    "bytes4": ("u32", "u32", 1, 4),
    "bytes2": ("u16", "u16", 1, 2),
    "bf16_fp8": ("bf16", "fp8e4nv", 1, 2),
    "fp16_fp8": ("fp16", "fp8e4nv", 1, 2),
    "fp32_fp8": ("fp32", "fp8e4nv", 1, 4),
}


def variants(target: Target) -> Iterator[Variant]:
    for name, (given, element, count, size) in WORDS.items():
        aligned = f"% {size}" if element == given else ""
        yield Variant(
            name,
            f"""key: *const void % {size}, value: *const void % {size},
                key_cache: *void {aligned}, value_cache: *void {aligned},
                page_stride: i64, token_stride: i64, head_stride: i64, pages: i64, page_size: i32,
                page_inverse: u32, page_bits: i32,
                slots: *const void, slots_are_int64: i32, key_token_stride: i64,
                key_head_stride: i64, value_token_stride: i64, value_head_stride: i64,
                heads: i32, head_words: i32, key_scale: fp32, value_scale: fp32""",
            {"T": given, "Element": element, "kVec": count, "kThreads": THREADS},
            threads=THREADS,
            pdl=target.has_pdl,
        )


KERNELS = [CudaKernel("kv_store", "kv_store.cuh", variants, fuse_multiply_add=False)]

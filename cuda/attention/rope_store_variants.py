from collections.abc import Iterator
from itertools import product

from sgl_prebuilt.build import CudaKernel, Target, Variant

THREADS = 256
#: (elements per vector, vector pairs per lane), for aligned heads up to 128 wide, or any up to 256.
SHAPES = {"vector": (2, 1), "general": (1, 4)}


def variants(target: Target) -> Iterator[Variant]:
    for dtype, fp8 in product(("bf16", "fp16", "fp32"), (False, True)):
        element = "fp8e4nv" if fp8 else dtype
        for shape, (vec, pairs) in SHAPES.items():
            own, cached, angles = (
                f"{type_} % 8" if vec > 1 else type_ for type_ in (dtype, element, "fp32")
            )
            yield Variant(
                f"{dtype}{'_fp8' * fp8}_{shape}",
                f"""qkv: *{own}, positions: *const void, cos_sin: *const {angles},
                    key_cache: *{cached}, value_cache: *{cached}, page_stride: i64,
                    token_stride: i64, head_stride: i64, pages: i64, page_size: i32,
                    page_inverse: u32, page_bits: i32, slots: *const void,
                    query_gains: *const {own}, key_gains: *const {own}, positions_are_int64: i32,
                    slots_are_int64: i32, qkv_token_stride: i64, qkv_head_stride: i64,
                    cos_sin_stride: i64, cached_positions: i64, query_heads: i32,
                    kv_heads: i32, head_dim: i32, eps: fp32, gain_offset: fp32,
                    key_scale: fp32, value_scale: fp32""",
                {"T": dtype, "Element": element, "kVec": vec, "kPairs": pairs, "kThreads": THREADS},
                threads=THREADS,
                pdl=target.has_pdl,
            )


KERNELS = [CudaKernel("rope_store", "rope_store.cuh", variants, fuse_multiply_add=True)]

from collections.abc import Iterator

from sgl_prebuilt.build import CudaKernel, Target, Variant

THREADS = 1024


def variants(target: Target) -> Iterator[Variant]:
    for experts in (1024, 8192):
        yield Variant(
            f"experts{experts}",
            """topk_ids: *const void, sorted_ids: *i32, expert_ids: *i32, total_out: *i32,
               row_stride: i64, top_k: i32, pairs: i32, experts: i32, block_size: i32, fill_to: i32,
               first_bucket: i32, ids_are_int64: i32""",
            {"kMaxExperts": experts, "kThreads": THREADS},
            threads=THREADS,
            dynamic_shared=3 * 4 * (experts + 1),
            pdl=target.has_pdl,
        )


KERNELS = [CudaKernel("moe_align_buckets", "moe_alignment.cuh", variants, fuse_multiply_add=False)]

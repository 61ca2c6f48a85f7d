from collections.abc import Iterator

from sgl_prebuilt.build import CudaKernel, Excluded, Target, Variant

THREADS = 256


def variants(target: Target) -> Iterator[Variant | Excluded]:
    if target.capability != 90:
        yield Excluded("vector", "only hopper_moe_gemm takes sorted rows")
        return
    yield Variant(
        "vector",
        """out: *void % 16, out_scales: *fp32, input: *const void % 16, input_scales: *const fp32,
           sorted_ids: *const i32, total: *const i32, input_stride: i64, width: i32, slots: i32,
           pairs: i32, pairs_per_row: i32""",
        {"kThreads": THREADS},
        threads=THREADS,
        pdl=True,
    )


KERNELS = [CudaKernel("moe_sort_rows", "moe_sort_rows.cuh", variants, fuse_multiply_add=True)]

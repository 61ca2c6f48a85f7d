from collections.abc import Iterator

from sgl_prebuilt.build import CudaKernel, Excluded, Target, Variant

THREADS = 128


def variants(target: Target) -> Iterator[Variant | Excluded]:
    for dtype in ("bf16", "fp16"):
        if not target.has_fp8:
            yield Excluded(dtype, f"{target.name} has no FP8 instructions")
            continue
        yield Variant(
            dtype,
            f"""out: *{dtype}, input: *const {dtype} % 16, weights: *const fp8e4nv % 16,
                sorted_ids: *const i32, expert_ids: *const i32, total: *const i32, out_stride: i64,
                input_stride: i64, expert_stride: i64, weight_stride: i64, n: i32, k: i32,
                pairs: i32, pairs_per_row: i32, experts: i32, block_size: i32,
                weight_scales: *const fp32, scales_expert_stride: i64, weight_row_stride: i64,
                weight_group_stride: i64, weight_row_shift: i32""",
            {
                "T": dtype,
                "kTilePairs": 16,
                "kTileColumns": THREADS // 2,
                "kThreads": THREADS,
                "kResidentBlocks": 5,
            },
            threads=THREADS,
            pdl=target.has_pdl,
        )


KERNELS = [CudaKernel("moe_fp8_gemv", "moe_fp8_gemv.cuh", variants, fuse_multiply_add=True)]

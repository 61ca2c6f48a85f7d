from collections.abc import Iterator
from itertools import product

from sgl_prebuilt.build import CudaKernel, Excluded, Target, Variant

REASON = "it is written for Hopper's wgmma; moe_grouped_gemm serves this target"


def variants(target: Target) -> Iterator[Variant | Excluded]:
    """The sizes of cluster share their code."""
    for dtype, fp8, blocks in product(("bf16", "fp16"), (False, True), (1, 2, 3, 4)):
        name, input = f"{dtype}{'_fp8' * fp8}_cluster{blocks}", "fp8e4nv" if fp8 else dtype
        if target.capability != 90:
            yield Excluded(name, REASON)
            continue
        yield Variant(
            name,
            f"""weights: tensormap, sorted_input: tensormap, out: *{dtype} % 16,
                input: *const {input} % 16,
                pair_weights: *const fp32, sorted_ids: *const i32, expert_ids: *const i32,
                total: *const i32, input_scales: *const fp32, weight_scales: *const fp32,
                out_stride: i64, input_stride: i64, pair_weights_stride: i64,
                scales_expert_stride: i64, weight_row_stride: i64, weight_group_stride: i64,
                weight_row_shift: i32, n: i32, k: i32, pairs: i32, pairs_per_row: i32,
                experts: i32, block_size: i32, sorts_output: i32, most_across: i32,
                form: i32, tile_columns: i32, stage_count: i32, staged_strips: i32, down: i32,
                band: i32, tall: i32, wide: i32, steps: i32, streams_weight: i32, loaded_rows: i32,
                last_row_start: i32, last_column_start: i32""",
            {"T": dtype, "X": input, "kSharedBytes": target.max_shared},
            threads=384,
            dynamic_shared=target.max_shared,
            cluster=(blocks,),
            pdl=True,
        )


KERNELS = [CudaKernel("hopper_moe_gemm", "hopper_moe_gemm.cuh", variants, fuse_multiply_add=True)]

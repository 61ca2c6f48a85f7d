from collections.abc import Iterator
from itertools import product

from sgl_prebuilt.build import CudaKernel, Excluded, Target, Variant


def variants(target: Target) -> Iterator[Variant | Excluded]:
    """The sizes of cluster share their code."""
    for dtype, fp8, blocks in product(("bf16", "fp16"), (False, True), (1, 2, 3, 4)):
        name = f"{dtype}{'_fp8' * fp8}_cluster{blocks}"
        if target.capability != 90:
            yield Excluded(name, "it is written for Hopper's wgmma; linear and fp8_gemm are not")
            continue
        yield Variant(
            name,
            f"""rows: tensormap, columns: tensormap, out: tensormap, residual: tensormap,
                bias: *const {dtype}, rows_scales: *const fp32, columns_scales: *const fp32,
                rows_row_stride: i64, rows_group_stride: i64, columns_row_stride: i64,
                columns_group_stride: i64, rows_row_shift: i32, columns_row_shift: i32,
                row_count: i32, column_count: i32, has_residual: i32, gelu: i32, scale: fp32,
                constant_weight: i32, across: i32,
                form: i32, tile_columns: i32, stage_count: i32, staged_strips: i32, down: i32,
                band: i32, tall: i32, wide: i32, steps: i32, streams_weight: i32, loaded_rows: i32,
                last_row_start: i32, last_column_start: i32""",
            {"T": dtype, "X": "fp8e4nv" if fp8 else dtype, "kSharedBytes": target.max_shared},
            threads=384,
            dynamic_shared=target.max_shared,
            cluster=(blocks,),
            pdl=True,
        )


KERNELS = [CudaKernel("hopper_gemm", "hopper_gemm.cuh", variants, fuse_multiply_add=True)]

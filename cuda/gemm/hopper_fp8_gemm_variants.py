from collections.abc import Iterator
from itertools import product

from sgl_prebuilt.build import CudaKernel, Excluded, Target, Variant

#: (parts of 128 columns in a tile, blocks in a cluster, stages)
TILES = {"narrow": (1, 1, 6), "paired": (2, 2, 4)}


def variants(target: Target) -> Iterator[Variant | Excluded]:
    for dtype, tile in product(("bf16", "fp16"), TILES):
        name = f"{dtype}_{tile}"
        if target.capability != 90:
            yield Excluded(name, "it is written for Hopper's wgmma; fp8_gemm is the portable one")
            continue
        parts, cluster, stages = TILES[tile]
        yield Variant(
            name,
            f"""a: tensormap, b: tensormap, out: *{dtype} % 16, bias: *const {dtype},
                a_scales: *const fp32, b_scales: *const fp32, out_stride: i64, a_row_stride: i64,
                a_group_stride: i64, b_row_stride: i64, b_group_stride: i64, a_row_shift: i32,
                b_row_shift: i32, m: i32, n: i32, k: i32""",
            {
                "T": dtype,
                "kParts": parts,
                "kCluster": cluster,
                "kStages": stages,
                "kSharedBytes": target.max_shared,
            },
            threads=384,
            dynamic_shared=target.max_shared,
            cluster=(cluster,),
            pdl=True,
        )


KERNELS = [CudaKernel("hopper_fp8_gemm", "hopper_fp8_gemm.cuh", variants, fuse_multiply_add=True)]

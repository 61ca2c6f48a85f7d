from collections.abc import Iterator
from itertools import product

from sgl_prebuilt.build import CudaKernel, Excluded, Target, Variant

#: How many columns of the result a tile has.
FORMS = {"plain": 256, "gated": 128}
#: Only `fused_moe` gates, and it chooses its own block size.
SHAPES = ("plain", 128), ("plain", 192), ("gated", 192)


def variants(target: Target) -> Iterator[Variant | Excluded]:
    for dtype, (form, pairs) in product(("bf16", "fp16"), SHAPES):
        name = f"{dtype}_{form}_pairs{pairs}"
        if target.capability != 90:
            yield Excluded(
                name, "it is written for Hopper's wgmma; moe_grouped_gemm serves this target"
            )
            continue
        yield Variant(
            name,
            f"""weights: tensormap, out: *{dtype} % 16, input: *const {dtype} % 16,
                pair_weights: *const fp32, sorted_ids: *const i32, expert_ids: *const i32,
                total: *const i32, out_stride: i64, input_stride: i64, pair_weights_stride: i64,
                n: i32, k: i32, pairs: i32, pairs_per_row: i32, experts: i32, block_size: i32,
                max_row_tiles: i32""",
            {
                "T": dtype,
                "kGated": form == "gated",
                "kTilePairs": pairs,
                "kTileColumns": FORMS[form],
                "kSharedBytes": target.max_shared,
            },
            threads=128 + 2 * pairs,
            dynamic_shared=target.max_shared,
            pdl=True,
        )


KERNELS = [
    CudaKernel("hopper_moe_wide_gemm", "hopper_moe_wide_gemm.cuh", variants, fuse_multiply_add=True)
]

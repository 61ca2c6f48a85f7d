from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from sgl_prebuilt.build import Excluded, Target, TritonKernel, Variant


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    threads: int
    stages: int


def tiles(target: Target) -> dict[str, Tile]:
    """With w8a16 the weights are FP8, and with w8a8 the inputs are too."""
    roomy = target.max_shared > 200_000
    return {
        "rows16": Tile(16, 64, 128, 128, 4),
        "rows64": Tile(64, 128, 64, 128, 4 if roomy else 3),
        "rows128": Tile(128, 128, 64, 256, 3),
        "general": Tile(16, 32, 32, 128, 2),
        "w8a16_rows64": Tile(64, 128, 128, 256, 3),
        "w8a16_general": Tile(16, 16, 128, 128, 1),
        "w8a8_rows64": Tile(64, 128, 128, 128, 4 if roomy else 3),
    }


def variants(target: Target) -> Iterator[Variant | Excluded]:
    for dtype, (shape, tile) in product(("bf16", "fp16", "fp32"), tiles(target).items()):
        name, general, fp8 = f"{dtype}_{shape}", shape.endswith("general"), shape.startswith("w8")
        if dtype == "fp32" and not general:
            continue
        if fp8 and not target.has_fp8:
            yield Excluded(name, f"{target.name} has no FP8 instructions")
            continue
        pointer, size = ("", "") if general else ("% 16", "% 8")
        weights, depth = ("fp8e4nv", pointer) if fp8 else (dtype, size)
        input, row = (weights, depth) if shape.startswith("w8a8") else (dtype, size)
        yield Variant(
            name,
            f"""out: *{dtype} {pointer}, input: *{input} {pointer}, weights: *{weights} {pointer},
                sorted_ids: *i32, expert_ids: *i32, total: *i32, out_stride: i64 {size},
                input_stride: i64 {row}, expert_stride: i64 {depth}, weight_stride: i64 {depth},
                n: i32 {size}, k: i32 {depth}, pairs: i32, pairs_per_row: i32, experts: i32,
                block_size: i32, weight_scales: *fp32, scales_expert_stride: i64,
                weight_row_stride: i64, weight_group_stride: i64, weight_row_shift: i32,
                input_scales: *fp32""",
            {"TILE_M": tile.m, "TILE_N": tile.n, "TILE_K": tile.k}
            | {"WIDENS": weights != input, "PDL": target.has_pdl},
            threads=tile.threads,
            stages=tile.stages,
            pdl=target.has_pdl,
        )


KERNELS = [TritonKernel("moe_grouped_gemm", "moe_gemm.py", variants, fuse_multiply_add=True)]

from collections.abc import Iterator
from typing import NamedTuple

from sgl_prebuilt.build import Target, TritonKernel, Variant


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    threads: int
    stages: int


def variants(target: Target) -> Iterator[Variant]:
    roomy = target.max_shared > 200_000
    tiles = {
        "rows16": Tile(16, 64, 128, 128, 4),
        "rows64": Tile(64, 128, 64, 128, 4 if roomy else 3),
        "rows128": Tile(128, 128, 64, 256, 3),
        "general": Tile(16, 32, 32, 128, 2),
    }
    for dtype in ("bf16", "fp16", "fp32"):
        for shape, tile in tiles.items():
            if dtype == "fp32" and shape != "general":
                continue
            pointer, size = ("", "") if shape == "general" else ("% 16", "% 8")
            yield Variant(
                f"{dtype}_{shape}",
                f"""out: *{dtype} {pointer}, input: *{dtype} {pointer}, weights: *{dtype} {pointer},
                    sorted_ids: *i32, expert_ids: *i32, total: *i32, out_stride: i64 {size},
                    input_stride: i64 {size}, expert_stride: i64 {size}, weight_stride: i64 {size},
                    n: i32 {size}, k: i32 {size}, pairs: i32, pairs_per_row: i32, experts: i32,
                    block_size: i32""",
                {"TILE_M": tile.m, "TILE_N": tile.n, "TILE_K": tile.k, "PDL": target.has_pdl},
                threads=tile.threads,
                stages=tile.stages,
                pdl=target.has_pdl,
            )


KERNELS = [TritonKernel("moe_grouped_gemm", "moe_gemm.py", variants, fuse_multiply_add=True)]

from collections.abc import Iterator
from itertools import product

from sgl_prebuilt.build import Excluded, Target, TritonKernel, Variant

TILES = {"vector": (64, 128), "general": (32, 32)}


def variants(target: Target) -> Iterator[Variant | Excluded]:
    for dtype, shape in product(("bf16", "fp16", "fp32"), TILES):
        name = f"{dtype}_{shape}"
        if not target.has_fp8:
            yield Excluded(name, f"{target.name} has no FP8 instructions")
            continue
        operand, result = ("% 16", "% 8") if shape == "vector" else ("", "")
        yield Variant(
            name,
            f"""a: *fp8e4nv {operand}, b: *fp8e4nv {operand}, out: *{dtype} {operand},
                bias: *{dtype}, a_scales: *fp32, b_scales: *fp32, a_stride: i64 {operand},
                b_stride: i64 {operand}, out_stride: i64 {result}, a_row_stride: i64,
                a_group_stride: i64, b_row_stride: i64, b_group_stride: i64, a_row_shift: i32,
                b_row_shift: i32, has_bias: i32, m: i32, n: i32 {result}, k: i32 {operand}""",
            dict(zip(("TILE_M", "TILE_N"), TILES[shape], strict=True))
            | {"GROUP": 128, "PDL": target.has_pdl},
            threads=256,
            stages=3 if shape == "vector" else 1,
            pdl=target.has_pdl,
        )


KERNELS = [TritonKernel("fp8_gemm", "fp8_gemm.py", variants, fuse_multiply_add=True)]

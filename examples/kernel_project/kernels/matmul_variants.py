from collections.abc import Iterator

from sgl_prebuilt.build import Target, TritonKernel, Variant


def variants(target: Target) -> Iterator[Variant]:
    # Every stage holds a tile of each operand in shared memory, whose size depends on the target.
    wide = 256 if target.max_shared > 200_000 else 128
    for dtype in ("bf16", "fp16"):
        for kind, address, size, tile_n in (
            ("aligned", "% 16", "% 16", wide),
            ("odd_sizes", "% 16", "", 64),
            ("general", "", "", 64),
        ):
            yield Variant(
                f"{dtype}_{kind}",
                f"""c: *{dtype} {address}, a: *{dtype} {address}, b: *{dtype} {address},
                    m: i32, n: i32 {size}, k: i32 {size}""",
                {"TILE_M": 128, "TILE_N": tile_n, "TILE_K": 64},
                threads=256,
                stages=3,
            )


KERNELS = [TritonKernel("matmul", "matmul.py", variants, fuse_multiply_add=True)]

from collections.abc import Iterator
from itertools import product

from sgl_prebuilt.build import CudaKernel, Excluded, Target, Variant

#: Two blocks must fit on an SM, and the hardware reserves 1 KiB for each.
MAX_SHARED = 113 * 1024


def shared_bytes(tokens: int, split: int, stages: int) -> int:
    """The size of LinearStages, which the kernel checks."""
    stage, pair = 128 * (64 + tokens + 1) + 24, 16 * 34 + 8
    pairs = tokens // 2 + -(tokens // 2) % split
    size = stages * stage + pairs * pair + 16 * tokens + 8
    return size + -size % 1024


def variants(target: Target) -> Iterator[Variant | Excluded]:
    for dtype, tokens, split, stages in product(
        ("bf16", "fp16"), range(8, 65, 8), (1, 2, 4, 8), (4, 6, 8)
    ):
        name = f"{dtype}_tokens{tokens}_split{split}_stages{stages}"
        if (shared := shared_bytes(tokens, split, stages)) > MAX_SHARED:
            continue
        if target.capability != 90:
            yield Excluded(name, "it is written for Hopper's wgmma; linear serves this target")
            continue
        yield Variant(
            name,
            f"""weight: tensormap, out: *{dtype}, input: *const {dtype} % 16,
                bias: *const {dtype}, gains: *const {dtype} % 16, residual: *const {dtype},
                out_stride: i64, input_stride: i64, residual_stride: i64, tokens: i32,
                outputs: i32, width: i32, gated: i32,
                constant_weight: i32, eps: fp32, scale: fp32""",
            {
                "T": dtype,
                "kTokens": tokens,
                "kSplit": split,
                "kStages": stages,
                "kSharedBytes": shared,
            },
            threads=256,
            dynamic_shared=shared,
            cluster=(split,),
            pdl=True,
        )


KERNELS = [CudaKernel("hopper_linear", "hopper_linear.cuh", variants, fuse_multiply_add=True)]

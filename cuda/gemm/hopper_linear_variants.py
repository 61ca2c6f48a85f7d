from collections.abc import Iterator
from functools import partial
from itertools import product

from sgl_prebuilt.build import CudaKernel, Excluded, Target, Variant

#: Two blocks must fit on an SM, and the hardware reserves 1 KiB for each.
MAX_SHARED = 113 * 1024
#: By the kind of kernel, which names the bits of its weights and of its inputs.
WEIGHT_TYPES = {"_w8a8": "fp8e4nv", "_w8a16": "fp8e4nv", "_w4a16": "u8"}
#: What `shapes` gives for packed weights, by the kernel's most tokens.
PACKED_SHAPES = {16: [(8, 4, 3), (8, 6, 2), (16, 3, 3), (16, 4, 2)], 32: [(24, 4, 2), (32, 3, 2)]}


def shared_bytes(kind: str, tokens: int, split: int, stages: int) -> int:
    """The size of LinearStages, which the kernel checks."""
    panels, groups = {"_w8a16": (2, 1), "_w4a16": (4, 2048 + 4)}.get(kind, (1, 1))
    stage, pair = 128 * (64 + panels * (tokens + 1)) + 24 + groups, 16 * 34 + 8
    pairs = tokens // 2 + -(tokens // 2) % split
    size = stages * stage + pairs * pair + 16 * tokens + 8
    return size + -size % 1024


def shapes(dtype: str, kind: str, most: int) -> Iterator[tuple[int, int, int]]:
    """The tokens, the stages, and the blocks that the registers of an SM allow."""
    for tokens, stages in product((most - 8, most), (4, 6, 8)):
        if not kind:
            yield tokens, stages, 4 if tokens <= 32 else 3
        elif kind == "_w8a8" and tokens == most:
            yield tokens, stages, {48: 3, 64: 2}.get(tokens, 4)
        elif kind == "_w8a16" and tokens != 24:
            yield tokens, stages, {8: 4 if dtype == "bf16" else 3, 16: 3}.get(tokens, 2)
    if kind == "_w4a16":
        yield from PACKED_SHAPES[most]


def splits(kind: str, resident: int) -> tuple[int, ...]:
    if kind != "_w4a16":
        return 1, 2, 4, 8
    return (1, 2, 4) if resident == 3 else (1, 2, 3, 4, 8)


def variants(dtype: str, kind: str, most: int, target: Target) -> Iterator[Variant | Excluded]:
    each = ((*own, split) for own in shapes(dtype, kind, most) for split in splits(kind, own[2]))
    for tokens, stages, resident, split in each:
        name = f"tokens{tokens}_split{split}_stages{stages}"
        input = "fp8e4nv" if kind == "_w8a8" else dtype
        if (shared := shared_bytes(kind, tokens, split, stages)) > MAX_SHARED:
            continue
        if target.capability != 90:
            yield Excluded(name, "it is written for Hopper's wgmma; linear serves this target")
            continue
        yield Variant(
            name,
            f"""weight: tensormap, out: *{dtype}, input: *const {input} % 16,
                bias: *const {dtype}, gains: *const {input} % 16, residual: *const {dtype},
                out_stride: i64, input_stride: i64, residual_stride: i64, tokens: i32,
                outputs: i32, width: i32, gated: i32, gelu: i32,
                constant_weight: i32, eps: fp32, scale: fp32, weight_scales: *const fp32,
                weight_row_stride: i64, weight_group_stride: i64, weight_row_shift: i32,
                input_scales: *const fp32, input_scales_stride: i64,
                group_scales: *const {input}, group_zeros: *const {input}, group_stride: i64,
                group_inverse: u32, is_by_word: i32, is_mxfp4: i32""",
            {
                "T": dtype,
                "X": input,
                "W": WEIGHT_TYPES.get(kind, dtype),
                "kTokens": tokens,
                "kSplit": split,
                "kStages": stages,
                "kResidentBlocks": resident,
                "kSharedBytes": shared,
            },
            threads=192 if kind == "_w4a16" else 256,
            dynamic_shared=shared,
            cluster=(split,),
            pdl=True,
        )


def kernel(dtype: str, kind: str, most: int) -> CudaKernel:
    """A first call checks and loads all of a kernel's variants, so each kernel has only a few."""
    name = f"hopper_linear_{dtype}{kind}_{most}"
    own = partial(variants, dtype, kind, most)
    return CudaKernel(
        name, "hopper_linear.cuh", own, fuse_multiply_add=True, defines={"hopper_linear": name}
    )


KERNELS = [
    kernel(dtype, kind, most)
    for dtype, kind, most in product(("bf16", "fp16"), ("", *WEIGHT_TYPES), (16, 32, 48, 64))
    if not kind.endswith("a16") or most <= 32
]

from collections.abc import Iterator
from functools import partial
from itertools import product

from sgl_prebuilt.build import CudaKernel, Excluded, Target, Variant

THREADS = 128
#: Hopper's (tokens, rows, stages, blocks on an SM).
TILES = (
    (16, 128, 7, 2),
    (32, 128, 6, 2),
    (64, 128, 4, 2),
    (64, 256, 6, 1),
    (128, 128, 5, 1),
    (128, 256, 4, 1),
)


def signature(dtype: str, aligned: str = "") -> str:
    return f"""
        out: *{dtype}{aligned}, input: *const {dtype} % 16, weight: *const u8 % 16,
        bias: *const {dtype}{aligned}, residual: *const {dtype}{aligned}, sorted_ids: *const i32,
        expert_ids: *const i32, total: *const i32, pair_weights: *const fp32,
        out_stride: i64, input_stride: i64, weight_stride: i64, residual_stride: i64,
        weight_expert_stride: i64, groups_expert_stride: i64, bias_expert_stride: i64,
        experts: i32, pairs_per_row: i32, tokens: i32, outputs: i32, width: i32, gated: i32,
        gelu: i32, gate_alpha: fp32, limit: fp32, up_offset: fp32, scale: fp32,
        group_scales: *const {dtype}{aligned}, group_zeros: *const {dtype}{aligned},
        group_stride: i64, group_inverse: u32, is_by_word: i32, is_mxfp4: i32"""


def portable(target: Target) -> Iterator[Variant]:
    for dtype, tokens in product(("bf16", "fp16"), (8, 16)):
        yield Variant(
            f"{dtype}_tokens{tokens}",
            signature(dtype),
            {"T": dtype, "kRows": 32, "kTokens": tokens, "kThreads": THREADS},
            threads=THREADS,
            pdl=target.has_pdl,
        )


def on_hopper(dtype: str, target: Target) -> Iterator[Variant | Excluded]:
    """The sizes of cluster share their code."""
    for (tokens, rows, stages, resident), split in product(TILES, (1, 2, 3, 4, 8)):
        name = f"tokens{tokens}_rows{rows}_split{split}"
        if target.capability != 90:
            yield Excluded(name, "it is written for Hopper's wgmma; packed_linear is not")
            continue
        shared = stages * (256 * tokens + 80 * rows) + 2048
        yield Variant(
            name,
            signature(dtype, " % 16"),
            {
                "T": dtype,
                "kRows": rows,
                "kTokens": tokens,
                "kStages": stages,
                "kResidentBlocks": resident,
                "kSharedBytes": shared,
            },
            threads=384,
            dynamic_shared=shared,
            cluster=(split,),
            pdl=True,
        )


def hopper_kernel(dtype: str) -> CudaKernel:
    name = f"hopper_packed_gemm_{dtype}"
    own, defines = partial(on_hopper, dtype), {"hopper_packed_gemm": name}
    return CudaKernel(name, "hopper_packed_gemm.cuh", own, fuse_multiply_add=True, defines=defines)


KERNELS = [
    CudaKernel("packed_linear", "packed_linear.cuh", portable, fuse_multiply_add=True),
    *map(hopper_kernel, ("bf16", "fp16")),
]

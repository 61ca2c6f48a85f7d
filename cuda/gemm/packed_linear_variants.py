from collections.abc import Iterator
from itertools import product

from sgl_prebuilt.build import CudaKernel, Target, Variant

THREADS = 128


def variants(target: Target) -> Iterator[Variant]:
    for dtype, tokens in product(("bf16", "fp16"), (8, 16)):
        yield Variant(
            f"{dtype}_tokens{tokens}",
            f"""out: *{dtype}, input: *const {dtype} % 16, weight: *const u8 % 16,
                bias: *const {dtype}, residual: *const {dtype}, sorted_ids: *const i32,
                expert_ids: *const i32, total: *const i32, pair_weights: *const fp32,
                out_stride: i64, input_stride: i64, weight_stride: i64, residual_stride: i64,
                weight_expert_stride: i64, groups_expert_stride: i64, bias_expert_stride: i64,
                experts: i32, pairs_per_row: i32, tokens: i32, outputs: i32, width: i32, gated: i32,
                gate_alpha: fp32, limit: fp32, up_offset: fp32, scale: fp32,
                group_scales: *const {dtype}, group_zeros: *const {dtype}, group_stride: i64,
                group_inverse: u32, is_by_word: i32, is_mxfp4: i32""",
            {"T": dtype, "kRows": 32, "kTokens": tokens, "kThreads": THREADS},
            threads=THREADS,
            pdl=target.has_pdl,
        )


KERNELS = [CudaKernel("packed_linear", "packed_linear.cuh", variants, fuse_multiply_add=True)]

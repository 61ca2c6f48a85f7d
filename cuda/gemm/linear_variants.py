from collections.abc import Iterator
from itertools import product

from sgl_prebuilt.build import CudaKernel, Target, Variant

THREADS = 256
SHAPES = {
    "bf16": ("vector", "norm", "general"),
    "fp16": ("vector", "general"),
    "fp32": ("general",),
}


def variants(target: Target) -> Iterator[Variant]:
    for dtype, shapes in SHAPES.items():
        for shape, fp8 in product(shapes, (False, True)):
            weight, aligned = "fp8e4nv" if fp8 else dtype, "" if shape == "general" else "% 16"
            yield Variant(
                f"{dtype}_{'fp8_' if fp8 else ''}{shape}",
                f"""out: *{dtype}, input: *const {dtype} {aligned},
                    weight: *const {weight} {aligned}, bias: *const {dtype},
                    gains: *const {dtype} {aligned}, residual: *const {dtype}, out_stride: i64,
                    input_stride: i64, weight_stride: i64, residual_stride: i64, tokens: i32,
                    outputs: i32, width: i32, gated: i32, gelu: i32,
                    constant_weight: i32, eps: fp32,
                    scale: fp32, weight_scales: *const fp32, weight_row_stride: i64,
                    weight_group_stride: i64, weight_row_shift: i32""",
                {
                    "T": dtype,
                    "W": weight,
                    "kTensorCores": shape != "general",
                    "kNorm": shape == "norm",
                    "kRows": 16,
                    "kTokens": 8,
                    "kChunks": 4 if fp8 else 8,
                    "kThreads": THREADS,
                },
                threads=THREADS,
                pdl=target.has_pdl,
            )


KERNELS = [CudaKernel("linear", "linear.cuh", variants, fuse_multiply_add=True)]

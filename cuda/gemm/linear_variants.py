from collections.abc import Iterator

from sgl_prebuilt.build import CudaKernel, Target, Variant

THREADS = 256
SHAPES = {
    "bf16": ("vector", "norm", "general"),
    "fp16": ("vector", "general"),
    "fp32": ("general",),
}


def variants(target: Target) -> Iterator[Variant]:
    for dtype, shapes in SHAPES.items():
        for shape in shapes:
            operand = f"*const {dtype}" if shape == "general" else f"*const {dtype} % 16"
            yield Variant(
                f"{dtype}_{shape}",
                f"""out: *{dtype}, input: {operand}, weight: {operand}, bias: *const {dtype},
                    gains: {operand}, residual: *const {dtype}, out_stride: i64, input_stride: i64,
                    weight_stride: i64, residual_stride: i64, tokens: i32, outputs: i32, width: i32,
                    gated: i32, constant_weight: i32, eps: fp32, scale: fp32""",
                {
                    "T": dtype,
                    "kTensorCores": shape != "general",
                    "kNorm": shape == "norm",
                    "kRows": 16,
                    "kTokens": 8,
                    "kChunks": 8,
                    "kThreads": THREADS,
                },
                threads=THREADS,
                pdl=target.has_pdl,
            )


KERNELS = [CudaKernel("linear", "linear.cuh", variants, fuse_multiply_add=True)]

from collections.abc import Iterator

from sgl_prebuilt.build import CudaKernel, Excluded, Target, Variant

THREADS = 256


def variants(target: Target) -> Iterator[Variant | Excluded]:
    for dtype in ("bf16", "fp16"):
        if target.capability != 90:
            yield Excluded(dtype, "only hopper_linear takes FP8 inputs")
            continue
        yield Variant(
            dtype,
            f"""out: *fp8e4nv % 16, scales: *fp32, input: *const {dtype} % 16,
                gains: *const {dtype} % 16, input_stride: i64, width: i32, eps: fp32""",
            {"T": dtype, "kThreads": THREADS},
            threads=THREADS,
            pdl=True,
        )


KERNELS = [CudaKernel("linear_inputs", "linear_inputs.cuh", variants, fuse_multiply_add=True)]

from collections.abc import Iterator
from itertools import product

from sgl_prebuilt.build import CudaKernel, Excluded, Target, Variant


def variants(target: Target) -> Iterator[Variant | Excluded]:
    for dtype, threads in product(("bf16", "fp16"), (32, 128, 256, 512)):
        name = f"{dtype}_threads{threads}"
        if target.capability != 90:
            yield Excluded(name, "only Hopper's products take such inputs")
            continue
        yield Variant(
            name,
            f"""out: *fp8e4nv % 16, scales: *fp32, input: *const {dtype} % 16,
                gains: *const {dtype} % 16, input_stride: i64, width: i32, eps: fp32""",
            {"T": dtype, "kThreads": threads},
            threads=threads,
            pdl=True,
        )


KERNELS = [CudaKernel("linear_inputs", "linear_inputs.cuh", variants, fuse_multiply_add=True)]

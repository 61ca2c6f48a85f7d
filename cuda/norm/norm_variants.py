from collections.abc import Iterator
from itertools import product

from sgl_prebuilt.build import CudaKernel, Target, Variant

VECTOR = {"bf16": 8, "fp16": 8, "fp32": 4}


def variants(target: Target) -> Iterator[Variant]:
    for dtype, form in product(VECTOR, ("plain", "residual", "adding")):
        shapes = {f"lanes{n}": (VECTOR[dtype], n) for n in (8, 32, 64, 128, 256, 512)}
        for shape, (vec, lanes) in {**shapes, "general": (1, 256)}.items():
            pointer = f"{dtype} % 16" if vec > 1 else dtype
            threads = max(lanes, 128)
            yield Variant(
                f"{dtype}_{form}_{shape}",
                f"""input: *{pointer}, other: *{pointer}, weight: *const {pointer},
                    rows: i64, inner_rows: i64, input_outer: i64, input_inner: i64,
                    other_outer: i64, other_inner: i64, width: i32, eps: fp32,
                    weight_offset: fp32, starts_next: i32""",
                {
                    "T": dtype,
                    "kVec": vec,
                    "kLanes": lanes,
                    "kCached": 4,
                    "kThreads": threads,
                    "kResidual": form == "residual",
                    "kAdds": form == "adding",
                },
                threads=threads,
                pdl=target.has_pdl,
            )


KERNELS = [CudaKernel("rmsnorm", "norm.cuh", variants, fuse_multiply_add=True)]

from collections.abc import Iterator
from itertools import product

from sgl_prebuilt.build import CudaKernel, Target, Variant

THREADS = 128


def variants(target: Target) -> Iterator[Variant]:
    for dtype, scoring, cached in product(
        ("bf16", "fp16", "fp32"), ("softmax", "sigmoid"), (4, 16)
    ):
        yield Variant(
            f"{dtype}_{scoring}_cached{cached}",
            f"""weights: *fp32, ids: *i32, logits: *const {dtype}, bias: *const fp32, tokens: i64,
                weights_stride: i64, ids_stride: i64, logits_stride: i64, experts: i32, top_k: i32,
                renormalize: i32, soft_cap: fp32""",
            {"T": dtype, "kSigmoid": scoring == "sigmoid", "kCached": cached, "kThreads": THREADS},
            threads=THREADS,
            pdl=target.has_pdl,
        )


KERNELS = [CudaKernel("moe_routing", "moe_routing.cuh", variants, fuse_multiply_add=True)]

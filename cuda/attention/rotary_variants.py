from collections.abc import Iterator
from itertools import product

from sgl_prebuilt.build import CudaKernel, Target, Variant

THREADS = 128
DTYPES_AND_ANGLES = [
    ("bf16", "bf16"),
    ("bf16", "fp32"),
    ("fp16", "fp16"),
    ("fp16", "fp32"),
    ("fp32", "fp32"),
]


def variants(target: Target) -> Iterator[Variant]:
    for (dtype, angle), neox, vec in product(DTYPES_AND_ANGLES, (True, False), (8, 1)):
        aligned = "% 16" if vec > 1 else ""
        yield Variant(
            f"{dtype}_{angle}_{'neox' if neox else 'gptj'}_{'vector' if vec > 1 else 'general'}",
            f"""positions: *const void, query: *{dtype} {aligned}, key: *{dtype} {aligned},
                cos_sin: *const {angle} {aligned}, positions_are_int64: i32,
                query_token_stride: i64, query_head_stride: i64, key_token_stride: i64,
                key_head_stride: i64, cos_sin_stride: i64, cached_positions: i64,
                query_heads: i32, key_heads: i32, pairs: i32""",
            {"T": dtype, "Angle": angle, "kVec": vec, "kNeox": neox, "kThreads": THREADS},
            threads=THREADS,
            pdl=target.has_pdl,
        )


KERNELS = [CudaKernel("rotary", "rotary.cuh", variants, fuse_multiply_add=True)]

from collections.abc import Iterator

from sgl_prebuilt.build import CudaKernel, Target, Variant

THREADS = 256


def variants(target: Target) -> Iterator[Variant]:
    for dtype in ("bf16", "fp16", "fp32"):
        for shape, vec in {"vector": 8, "general": 1}.items():
            writes, reads = ("% 8", "% 16") if vec > 1 else ("", "")
            yield Variant(
                f"{dtype}_{shape}",
                f"""out: *fp8e4nv {writes}, scales: *fp32, input: *const {dtype} {reads},
                    out_stride: i64, scale_row_stride: i64, scale_group_stride: i64,
                    input_stride: i64, width: i32, group_size: i32, lane_bits: i32, gated: i32,
                    power_of_two: i32, eps: fp32, lowest: fp32, highest: fp32""",
                {"T": dtype, "kVec": vec, "kThreads": THREADS},
                threads=THREADS,
                pdl=target.has_pdl,
            )


KERNELS = [CudaKernel("quant_groups", "quant_groups.cuh", variants, fuse_multiply_add=False)]

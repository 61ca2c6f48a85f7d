from collections.abc import Iterator
from itertools import product

from sgl_prebuilt.build import Target, TritonKernel, Variant

#: Threads, by the most pairs that the variant takes.
THREADS = {8: 32, 16: 64, 32: 128, 64: 256}


def variants(target: Target) -> Iterator[Variant]:
    for index, pairs in product(("i32", "i64"), THREADS):
        yield Variant(
            f"{index}_pairs{pairs}",
            f"""topk_ids: *{index}, sorted_ids: *i32, expert_ids: *i32, total_out: *i32,
                row_stride: i64, top_k: i32, pairs: i32, experts: i32, block_size: i32,
                fill_to: i32, first_bucket: i32""",
            {"PAIRS": pairs, "FILL": 4 * THREADS[pairs], "PDL": target.has_pdl},
            threads=THREADS[pairs],
            pdl=target.has_pdl,
        )


KERNELS = [TritonKernel("moe_align_pairs", "moe_alignment.py", variants, fuse_multiply_add=False)]

from collections.abc import Iterator
from itertools import product

from sgl_prebuilt.build import CudaKernel, Excluded, Target, Variant

REASON = "it is written for Hopper's wgmma; prefill_attention serves this target"
#: By head size: (consumer warpgroups, stages of keys, stages of values). With heads of 64 the
#: softmax takes as long as the products, and hiding it takes a third consumer.
SHAPES = {64: (3, 4, 4), 128: (2, 2, 3)}
SCHEDULE_THREADS = 512


def attention(target: Target) -> Iterator[Variant | Excluded]:
    for dtype, dim, split in product(("bf16", "fp16"), SHAPES, (False, True)):
        name = f"{dtype}_dim{dim}{'_split' if split else ''}"
        if target.capability != 90:
            yield Excluded(name, REASON)
            continue
        consumers, key_stages, value_stages = SHAPES[dim]
        yield Variant(
            name,
            f"""query: tensormap, key_cache: tensormap, value_cache: tensormap, out: *{dtype} % 16,
                parts: *fp32 % 16, log_masses: *fp32, page_table: *const i32,
                schedule: *const i32 % 16, counters: *i32, out_token_stride: i64,
                out_head_stride: i64, table_stride: i64, capacity: i32, page_bits: i32, pages: i32,
                kv_heads: i32, group: i32, consumer_tokens: i32, head_dim: i32, splits: i32,
                counted_tokens: i32, scale: fp32""",
            {
                "T": dtype,
                "kSplit": split,
                "kDim": dim,
                "kConsumers": consumers,
                "kKeyStages": key_stages,
                "kValueStages": value_stages,
                "kSharedBytes": target.max_shared,
            },
            threads=128 * (1 + consumers),
            dynamic_shared=target.max_shared,
            pdl=True,
        )


def schedule(target: Target) -> Iterator[Variant | Excluded]:
    if target.capability != 90:
        yield Excluded("sorted", REASON)
        return
    yield Variant(
        "sorted",
        """schedule: *i32 % 16, counters: *i32, seq_lens: *const i32, query_starts: *const i32,
           capacity: i32, counter_count: i32, batch: i32, tokens: i32, max_length: i32,
           tile_tokens: i32""",
        {"kThreads": SCHEDULE_THREADS},
        threads=SCHEDULE_THREADS,
        pdl=True,
    )


KERNELS = [
    CudaKernel(
        "hopper_prefill_attention",
        "hopper_prefill_attention.cuh",
        attention,
        fuse_multiply_add=True,
    ),
    CudaKernel("prefill_schedule", "prefill_schedule.cuh", schedule, fuse_multiply_add=True),
]

from collections.abc import Iterator
from functools import partial
from itertools import product

from sgl_prebuilt.build import CudaKernel, Excluded, Target, Variant

REASON = "it is written for Hopper's wgmma; prefill_attention serves this target"
#: By head size: (keys in a block, consumer warpgroups, and stages of queries, keys and values).
#: With heads of 64 the softmax takes as long as the products, and hiding it takes a third consumer.
SHAPES = {
    64: (128, 3, 2, 4, 4),
    96: (128, 2, 2, 2, 3),
    128: (128, 2, 2, 2, 3),
    256: (80, 2, 1, 2, 2),
}
SCHEDULE_THREADS = 256
TILING = """page_table: *const i32, seq_lens: *const i32, table_stride: i64, max_length: i32,
    batch: i32, window: i32, query_starts: *const i32, tokens: i32, tile_tokens: i32, packs: i32"""


def attention(fp8: bool, target: Target) -> Iterator[Variant | Excluded]:
    for dtype, dim in product(("bf16", "fp16"), SHAPES):
        name, element = f"{dtype}_dim{dim}", "fp8e4nv" if fp8 else dtype
        if target.capability != 90:
            yield Excluded(name, REASON)
            continue
        keys, consumers, query_stages, key_stages, value_stages = SHAPES[dim]
        yield Variant(
            name,
            f"""query: tensormap, key_boxes: tensormap, value_boxes: tensormap, out: *{dtype} % 16,
                parts: *fp32 % 16, log_masses: *fp32, schedule: *const i32 % 16, claimed: *i32,
                key_cache: *const {element} % 16, value_cache: *const {element} % 16,
                page_stride: i64, token_stride: i64, head_stride: i64, pages: i64, page_size: i32,
                page_inverse: u32, page_bits: i32, {TILING},
                out_token_stride: i64, out_head_stride: i64, group: i32, consumer_tokens: i32,
                head_dim: i32, pack_heads: i32, box_keys: i32, scale: fp32,
                sinks: *const fp32, value_scale: fp32""",
            {
                "T": dtype,
                "Element": element,
                "kDim": dim,
                "kKeys": keys,
                "kConsumers": consumers,
                "kQueryStages": query_stages,
                "kKeyStages": key_stages,
                "kValueStages": value_stages,
                "kMaxDealt": 23,
                "kMaxDealtBatch": 64,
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
        f"""items: *i32 % 16, split_tokens: *i32 % 16, split_count: *i32, claimed: *i32, {TILING},
            block_keys: i32, parts_cost: fp32, multiprocessors: i32, max_splits: i32,
            item_capacity: i32, part_capacity: i32, token_capacity: i32""",
        {"kThreads": SCHEDULE_THREADS},
        threads=SCHEDULE_THREADS,
        pdl=True,
    )


KERNELS = [
    *(
        CudaKernel(
            name,
            "hopper_prefill_attention.cuh",
            partial(attention, name.endswith("fp8")),
            fuse_multiply_add=True,
            defines={"hopper_prefill_attention": name},
        )
        for name in ("hopper_prefill_attention", "hopper_prefill_attention_fp8")
    ),
    CudaKernel("prefill_schedule", "prefill_schedule.cuh", schedule, fuse_multiply_add=True),
]

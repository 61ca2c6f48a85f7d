"""Sorts the (token, slot) pairs of an MoE layer by expert, into blocks of one expert each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgl_prebuilt.ops.common.rows import ceil_div, empty_beside, has_rows, is_count
from sgl_prebuilt.runtime.contract import INDICES, INT32, Spec
from sgl_prebuilt.runtime.op import declare
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES

MAX_EXPERTS = 8192
_MAX_SLOTS = 2**30  # leaves room in the kernels' 32-bit arithmetic


def moe_align(topk_ids: Tensor, block_size: int, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """`(sorted_ids, expert_ids, num_tokens_post_pad)` for `[tokens, top_k]` expert ids.

    Pair `token * top_k + slot` goes to its expert's bucket, in ascending order, and each bucket is
    padded to a multiple of `block_size` with the value `topk_ids.numel()`. An id outside
    `[0, num_experts)` is filtered: its bucket comes first, with the expert id -1. Nothing past the
    total is written.

    For example, `[[2, -1], [2, 0]]` with a block size of 2 gives the int32 tensors `[1, 4, 3, 4, 0,
    2]`, `[-1, 0, 2]` and a total of 6. The limits are 8,192 experts and 2**30 slots.
    """
    sizes = [0, 0, 1]  # placeholders for invalid arguments, which the op then reports
    if is_count(block_size) and is_count(num_experts):
        slots = slots_needed(topk_ids.numel(), num_experts, block_size) if has_rows(topk_ids) else 0
        if slots <= _MAX_SLOTS:
            sizes[:2] = slots, ceil_div(slots, block_size)
    sorted_ids, expert_ids, total = [empty_beside(topk_ids, (n,), torch.int32) for n in sizes]
    _moe_align(topk_ids, block_size, num_experts, sorted_ids, expert_ids, total)
    return sorted_ids, expert_ids, total


def moe_align_block_size(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
    cumsum_buffer: Tensor,
    pad_sorted_token_ids: bool = False,
    ignore_invalid_expert: bool = False,
) -> None:
    """`moe_align` into given tensors. Here `num_experts` counts the filtered bucket too.

    `pad_sorted_token_ids` pads past the total as well, and `ignore_invalid_expert` drops the
    filtered pairs. `cumsum_buffer` is not used.

    For n pairs, `sorted_token_ids` needs room for `n + min(n, num_experts) * (block_size - 1)`.
    """
    _moe_align_block_size(
        *(topk_ids, num_experts, block_size, sorted_token_ids, experts_ids, num_tokens_post_pad),
        *(cumsum_buffer, pad_sorted_token_ids, ignore_invalid_expert),
    )


def slots_needed(pairs: int, experts: int, block_size: int) -> int:
    """The worst case, in which each non-empty bucket needs `block_size - 1` slots of padding."""
    return pairs + min(pairs, experts + 1) * (block_size - 1)


def uses_pair_kernel(pairs: int, slots_written: int) -> bool:
    """Whether the single-block kernel is faster than the counting sort.

    The Triton kernel compares every pair with every other, so the number of experts costs it
    nothing. But its work is quadratic in the pairs, and its one block writes all the padding.

    On an H100 (`python -m benchmarks.moe`) it takes 2.60 us against 2.95 at 64 pairs, and
    2.82 against 2.94 at 4,096 slots. It is no faster at 8,192 slots.
    """
    return pairs <= 64 and slots_written <= 4096


class Alignment(NamedTuple):
    """The arguments of either form of the op. The tensors are Layouts, except in the reference."""

    topk_ids: Any
    block_size: int
    experts: int
    sorted_ids: Any
    expert_ids: Any
    total: Any
    pad_all: bool = False
    drop_filtered: bool = False

    def check(self) -> None:
        if not 0 < self.experts <= MAX_EXPERTS:
            raise ValueError(
                f"num_experts must describe 1 to {MAX_EXPERTS} experts, got {self.experts}"
            )
        if not 0 < self.block_size <= _MAX_SLOTS:
            raise ValueError(f"block_size must be from 1 to {_MAX_SLOTS}, got {self.block_size}")
        tokens, top_k = self.topk_ids.shape
        slots = slots_needed(tokens * top_k, self.experts, self.block_size)
        if max(slots, self.sorted_ids.shape[0]) > _MAX_SLOTS:
            raise ValueError(
                f"topk_ids and block_size need {slots} slots, and the limit is {_MAX_SLOTS}"
            )
        for name, layout, needed in (
            ("sorted_token_ids", self.sorted_ids, slots),
            ("experts_ids", self.expert_ids, slots // self.block_size),
            ("num_tokens_post_pad", self.total, 1),
        ):
            if layout.shape[0] < needed:
                raise ValueError(
                    f"{name} must have {needed} elements or more, got {layout.shape[0]}"
                )

    def plan(self, planner: Planner) -> Plan:
        ids = self.topk_ids
        tokens, top_k = ids.shape
        pairs = tokens * top_k
        fill_to = self.sorted_ids.shape[0] if self.pad_all else 0
        arguments = {
            "topk_ids": ids,
            "sorted_ids": self.sorted_ids,
            "expert_ids": self.expert_ids,
            "total_out": self.total,
            "row_stride": ids.strides[0] if tokens > 1 else top_k,
            "top_k": max(top_k, 1),
            "pairs": pairs,
            "experts": self.experts,
            "block_size": self.block_size,
            "fill_to": fill_to,
            "first_bucket": int(self.drop_filtered),
        }
        written = max(slots_needed(pairs, self.experts, self.block_size), fill_to)
        if uses_pair_kernel(pairs, written):
            size = planner.smallest("moe_align_pairs", "PAIRS", pairs)
            kernel = planner.variant("moe_align_pairs", f"{TYPE_NAMES[ids.dtype]}_pairs{size}")
            return (kernel.launch((1,), **arguments),)
        size = planner.smallest("moe_align_buckets", "kMaxExperts", self.experts)
        kernel = planner.variant("moe_align_buckets", f"experts{size}")
        # Enough blocks for one pair per thread, and one bucket to pad per warp.
        threads = max(pairs, 32 * (self.experts + 1), fill_to // 8)
        blocks = min(ceil_div(threads, kernel.threads), planner.device.gpu.multiprocessors)
        return (kernel.launch((blocks,), **arguments, ids_are_int64=ids.dtype is torch.int64),)

    def reference(self) -> None:
        ids, size = self.topk_ids.flatten().long(), self.block_size
        buckets = torch.where((ids >= 0) & (ids < self.experts), ids + 1, 0)
        buckets, pairs = buckets.sort(stable=True)
        if self.drop_filtered:
            buckets, pairs = buckets[buckets > 0], pairs[buckets > 0]
        counts = buckets.bincount(minlength=1)
        padding = -counts % size
        slots = torch.arange(len(pairs)) + (padding.cumsum(0) - padding)[buckets]
        total = len(pairs) + int(padding.sum())
        self.sorted_ids[: None if self.pad_all else total] = len(ids)
        self.sorted_ids[slots] = pairs.int()
        self.expert_ids[slots // size] = buckets.int() - 1
        self.total[0] = total


def _from_sgl_kernel(ids: Any, buckets: int, block_size: int, *others: Any) -> Alignment:
    sorted_ids, expert_ids, total, _, pad_all, drop_filtered = others
    return Alignment(
        ids, block_size, buckets - 1, sorted_ids, expert_ids, total, pad_all, drop_filtered
    )


def _declare(
    public: Callable[..., object], read: Callable[..., Alignment], **others: Spec
) -> Callable[..., None]:
    tensors = {
        "topk_ids": Spec(INDICES, "tokens top_k"),
        "sorted_token_ids": Spec(INT32, "slots", written=True),
        "experts_ids": Spec(INT32, "blocks", written=True),
        "num_tokens_post_pad": Spec(INT32, "one", written=True),
    }
    return declare(
        public,
        {**tensors, **others},
        check=lambda *arguments: read(*arguments).check(),
        plan=lambda planner, *arguments: read(*arguments).plan(planner),
        reference=lambda *arguments: read(*arguments).reference(),
    )


_moe_align = _declare(moe_align, Alignment)
_moe_align_block_size = _declare(
    moe_align_block_size, _from_sgl_kernel, cumsum_buffer=Spec(INT32, "scratch")
)

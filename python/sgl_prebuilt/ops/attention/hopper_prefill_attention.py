"""`paged_prefill_attention` on Hopper.

A batch of short or similar prompts takes one kernel, whose blocks deal themselves their items.
For any other, a small kernel first lists the items, and may split their keys; a third merges them.
"""

import math
from typing import Any, NamedTuple

import torch

from sgl_prebuilt.ops.attention.attention_splits import PartialResults, max_splits
from sgl_prebuilt.ops.attention.paged_cache import Sequences
from sgl_prebuilt.ops.common.hopper_panels import fits_panels, in_panels
from sgl_prebuilt.ops.common.rows import ceil_div
from sgl_prebuilt.runtime.device import LoadedVariant
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout

_KERNEL = "hopper_prefill_attention"
#: kConsumerRows in the kernel.
_CONSUMER_ROWS = 64
_LEAST_BOX_KEYS = 16
#: Scratch memory has room for this many split items for each SM.
_SPLIT_ITEMS = 3
#: In the time of a block of 128 keys: what it takes to write a whole tile's parts and merge them.
_PARTS_COST = 4
#: The most keys of an item that is never split.
_SHORT = 768
#: The most blocks of an item that is not split, if no sequence is over so many mean prompts long.
_SHORT_PROMPT, _SIMILAR = 24, 2.5
#: With more sequences, and more blocks in an item, sorting the items saves more than it costs.
_FEW_SEQUENCES, _FEW_BLOCKS = 5, 3
#: Dealt items come in an order that needs the L2 cache to hold most of these bytes, unless there
#: are only so many rounds of them.
_DEALT_BYTES, _FEW_ROUNDS = 2**26, 4


class Tiling(NamedTuple):
    """A batch in tiles of tokens and blocks of keys. An item is a tile for one pack of heads."""

    sequences: Sequences
    starts: Layout
    tokens: int
    heads: int
    #: The query heads that share a tile: those of one KV head, or an equal part of them.
    pack_heads: int
    consumers: int
    block_keys: int

    @property
    def packs(self) -> int:
        return self.heads // self.pack_heads

    @property
    def consumer_tokens(self) -> int:
        return _CONSUMER_ROWS // self.pack_heads

    @property
    def tile_tokens(self) -> int:
        return self.consumers * self.consumer_tokens

    def most_items(self) -> int:
        tiles = (self.tokens + self.sequences.batch * (self.tile_tokens - 1)) // self.tile_tokens
        return min(tiles, self.tokens) * self.packs

    def longest_item(self) -> int:
        """In blocks. A tile's windows may start inside one."""
        in_windows = self.sequences.most_seen + self.tile_tokens + self.block_keys - 2
        return ceil_div(min(self.sequences.max_length, in_windows), self.block_keys)

    def may_split(self, multiprocessors: int) -> bool:
        """Whether an item can outlast an SM's share of the least work: equal prompts, no prefix."""
        mean_blocks = (self.tokens / self.sequences.batch / self.block_keys + 1) / 2
        mean_blocks = min(mean_blocks, self.longest_item() / 2 + 1)
        least_work = self.tokens / self.tile_tokens * self.packs * mean_blocks
        return self.longest_item() > max(_SHORT // self.block_keys, least_work / multiprocessors)

    def has_equal_prompts(self) -> bool:
        """Whether the page table leaves no room for a prefix, or for a longer prompt."""
        spare = self.sequences.max_length - self.tokens // self.sequences.batch
        return spare < max(self.sequences.cache.page_size, self.block_keys)

    def has_similar_prompts(self) -> bool:
        longest = self.sequences.max_length - self.sequences.cache.page_size
        return longest <= _SIMILAR * self.tokens / self.sequences.batch

    def launch_arguments(self) -> dict[str, Any]:
        return self.sequences.launch_arguments() | {
            "query_starts": self.starts,
            "tokens": self.tokens,
            "tile_tokens": self.tile_tokens,
            "packs": self.packs,
        }


class _Schedule(NamedTuple):
    """What the attention kernel is told to do, and the launches before and after it."""

    most_items: int
    items: Layout | None = None
    claimed: Layout | None = None
    parts: Layout | None = None
    log_masses: Layout | None = None
    before: Plan = ()
    after: Plan = ()


def plan_hopper_prefill(
    planner: Planner,
    query: Layout,
    sequences: Sequences,
    starts: Layout,
    log2_scale: float,
    sinks: Layout | None,
    out: Layout,
) -> Plan | None:
    (tokens, heads, head_dim), cache = query.shape, sequences.cache
    group, multiprocessors = heads // cache.kv_heads, planner.device.gpu.multiprocessors
    if not (
        planner.shipped(_KERNEL, "kDim")
        and fits_panels(query, *cache.tensors, out)
        and cache.fits_vectors()
        and log2_scale > 1e-30
        # Starts that go back and forth can give each sequence every token.
        and sequences.batch * (tokens * heads // _CONSUMER_ROWS + heads) < 2**31
    ):
        return None
    dim = planner.smallest(_KERNEL, "kDim", head_dim)
    kernel = planner.variant(_KERNEL + "_fp8" * cache.is_fp8, f"{TYPE_NAMES[query.dtype]}_dim{dim}")
    consumers, block_keys = kernel.constants["kConsumers"], kernel.constants["kKeys"]
    # A whole group reads its keys least often, but may leave some of a tile's rows unused.
    tilings = (
        Tiling(sequences, starts, tokens, heads, size, consumers, block_keys)
        for size in range(min(group, _CONSUMER_ROWS), 0, -1)
        if group % size == 0
    )
    tiling = min(tilings, key=Tiling.most_items)
    if _suits_dealing(tiling, kernel, head_dim, multiprocessors):
        # With SMs to spare, smaller tiles finish sooner.
        smaller = (tiling._replace(consumers=count) for count in range(1, consumers))
        tiling = next((each for each in smaller if each.most_items() <= multiprocessors), tiling)
        schedule = _Schedule(tiling.most_items())
    else:
        schedule = _plan_schedule(planner, tiling, out)
    box_keys = math.gcd(cache.page_size, block_keys & -block_keys)
    attention = kernel.launch(
        (min(schedule.most_items, multiprocessors),),
        query=in_panels(query, tiling.consumer_tokens, tiling.pack_heads),
        key_boxes=in_panels(cache.keys, 1, box_keys, 1),
        value_boxes=in_panels(cache.values, 1, box_keys, 1),
        out=out,
        parts=schedule.parts,
        log_masses=schedule.log_masses,
        schedule=schedule.items,
        claimed=schedule.claimed,
        **cache.launch_arguments(),
        **tiling.launch_arguments(),
        out_token_stride=out.strides[0],
        out_head_stride=out.strides[1],
        group=group,
        consumer_tokens=tiling.consumer_tokens,
        head_dim=head_dim,
        pack_heads=tiling.pack_heads,
        box_keys=box_keys if box_keys >= _LEAST_BOX_KEYS and not cache.is_fp8 else 0,
        scale=log2_scale,
        sinks=sinks,
        value_scale=cache.value_scale,
    )
    return *schedule.before, attention, *schedule.after


def _suits_dealing(
    tiling: Tiling, kernel: LoadedVariant, head_dim: int, multiprocessors: int
) -> bool:
    """Dealing takes no account of prefixes, and splits nothing."""
    sequences, longest = tiling.sequences, tiling.longest_item()
    rounds = ceil_div(tiling.most_items(), multiprocessors)
    cached = sequences.batch * sequences.max_length * sequences.cache.kv_heads
    size = 4 * head_dim * (cached + tiling.tokens * tiling.heads)
    is_even = (
        tiling.has_similar_prompts()
        if longest <= _SHORT_PROMPT
        else tiling.has_equal_prompts() and not tiling.may_split(multiprocessors)
    )
    is_short = longest * tiling.block_keys <= _SHORT
    # A later tile does not cost more in a window, so a second round could pair two long items.
    if sequences.hides_keys and rounds > 1:
        is_short &= sequences.batch <= _FEW_SEQUENCES or longest <= _FEW_BLOCKS
    return (
        sequences.batch <= kernel.constants["kMaxDealtBatch"]
        and rounds <= kernel.constants["kMaxDealt"]
        and (is_short or is_even)
        and (size <= _DEALT_BYTES or rounds <= _FEW_ROUNDS)
    )


def _plan_schedule(planner: Planner, tiling: Tiling, out: Layout) -> _Schedule:
    multiprocessors = planner.device.gpu.multiprocessors
    splits = (
        min(max_splits(planner), tiling.longest_item()) if tiling.may_split(multiprocessors) else 1
    )
    split_items = _SPLIT_ITEMS * multiprocessors
    capacity = min(tiling.most_items() * splits, tiling.most_items() + split_items)
    parts = min(tiling.tokens * splits, split_items * tiling.tile_tokens // tiling.packs)
    if splits == 1 or parts < 2:
        parts = 0
    split_tokens = min(tiling.tokens, parts // 2)
    partial = PartialResults(planner, out, parts, split_tokens)
    items = planner.scratch(torch.int32, capacity + multiprocessors, 8)
    split_count, claimed = planner.scratch(torch.int32, 1), planner.scratch(torch.int32, 1)
    kernel = planner.variant("prefill_schedule", "sorted")
    listing = kernel.launch(
        (min(ceil_div(max(capacity, split_tokens // 4), kernel.threads), multiprocessors),),
        items=items,
        split_tokens=partial.split_tokens,
        split_count=split_count,
        claimed=claimed,
        **tiling.launch_arguments(),
        block_keys=tiling.block_keys,
        parts_cost=_PARTS_COST * 128 / tiling.block_keys,
        multiprocessors=multiprocessors,
        max_splits=splits,
        item_capacity=capacity,
        part_capacity=parts,
        token_capacity=split_tokens,
    )
    merge = partial.plan_merge(splits, split_count)
    return _Schedule(capacity, items, claimed, partial.parts, partial.log_masses, (listing,), merge)

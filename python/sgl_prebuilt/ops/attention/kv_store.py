"""Writes keys and values into a paged cache."""

import torch
from torch import Tensor

from sgl_prebuilt.ops.common.rows import blocks_in_y_and_z
from sgl_prebuilt.runtime.contract import FLOATS, INDICES, Spec
from sgl_prebuilt.runtime.op import declare
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import Layout

CACHE_SHAPE = "pages page_size kv_heads head_dim"


def store_kv(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    """Copies `key[i]` and `value[i]` to slot `slots[i]`, which is `page * page_size + offset`.

    `key` and `value` are `[tokens, kv_heads, head_dim]`, the caches
    `[pages, page_size, kv_heads, head_dim]`. A slot that the cache does not have, such as -1, is
    skipped. Slots must differ from each other.

    For a head-first cache, pass a transposed view.
    """
    _store_kv(key, value, key_cache, value_cache, slots)


def check_caches(key_cache: Layout, value_cache: Layout) -> None:
    if key_cache.shape[1] == 0:
        raise ValueError(
            f"key_cache must have a page_size of 1 or more, got {list(key_cache.shape)}"
        )
    for size, a, b in zip(key_cache.shape, key_cache.strides, value_cache.strides, strict=True):
        if size > 1 and a != b:
            raise ValueError(
                f"value_cache must have the strides of key_cache, {key_cache.strides}, "
                f"got {value_cache.strides}"
            )


def _check(_k: Layout, _v: Layout, key_cache: Layout, value_cache: Layout, _slots: Layout) -> None:
    check_caches(key_cache, value_cache)


def _plan(
    planner: Planner,
    key: Layout,
    value: Layout,
    key_cache: Layout,
    value_cache: Layout,
    slots: Layout,
) -> Plan:
    if 0 in key.shape:
        return ()
    tokens, heads, head_dim = key.shape
    itemsize = key.dtype.itemsize
    aligned = key.alignment == value.alignment == key_cache.alignment == value_cache.alignment == 16
    word = 16 if aligned and head_dim * itemsize % 16 == 0 else itemsize
    kernel = planner.variant("kv_store", f"bytes{word}")
    per_word = word // itemsize
    head_words = head_dim // per_word
    return (
        kernel.launch(
            (tokens, *blocks_in_y_and_z(heads * head_words, kernel.threads, "words in a key")),
            key=key,
            value=value,
            key_cache=key_cache,
            value_cache=value_cache,
            slots=slots,
            slots_are_int64=slots.dtype is torch.int64,
            key_token_stride=key.strides[0] // per_word,
            key_head_stride=key.strides[1] // per_word,
            value_token_stride=value.strides[0] // per_word,
            value_head_stride=value.strides[1] // per_word,
            page_stride=key_cache.strides[0] // per_word,
            token_stride=key_cache.strides[1] // per_word,
            head_stride=key_cache.strides[2] // per_word,
            pages=key_cache.shape[0],
            page_size=key_cache.shape[1],
            heads=heads,
            head_words=head_words,
        ),
    )


def store_reference(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    pages, page_size = key_cache.shape[:2]
    slots = slots.long()
    kept = (slots >= 0) & (slots < pages * page_size)
    where = slots[kept] // page_size, slots[kept] % page_size
    key_cache[where] = key[kept]
    value_cache[where] = value[kept]


_store_kv = declare(
    store_kv,
    {
        "key": Spec(FLOATS, "tokens kv_heads head_dim"),
        "value": Spec("key", "tokens kv_heads head_dim"),
        "key_cache": Spec("key", CACHE_SHAPE, written=True),
        "value_cache": Spec("key", CACHE_SHAPE, written=True),
        "slots": Spec(INDICES, "tokens"),
    },
    check=_check,
    plan=_plan,
    reference=store_reference,
)

"""Writes keys and values into a paged cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from sgl_prebuilt.ops.attention.paged_cache import cache_of, cache_specs
from sgl_prebuilt.ops.common.rows import blocks_in_y_and_z
from sgl_prebuilt.runtime.contract import FLOATS, INDICES, Spec
from sgl_prebuilt.runtime.op import Operand, declare
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES


def store_kv(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    """Copies `key[i]` and `value[i]` to slot `slots[i]`, which is `page * page_size + offset`.

    `key` and `value` are `[tokens, kv_heads, head_dim]`, the caches
    `[pages, page_size, kv_heads, head_dim]`. A slot that the cache does not have, such as -1, is
    skipped. Slots must differ from each other.

    The caches have the type of `key`, or are FP8. They then get `key / k_scale` and `value /
    v_scale`, cut to at most 448 in size. Give every op that reads them the same scales.

    For a head-first cache, pass a transposed view.
    """
    _store_kv(key, value, key_cache, value_cache, slots, k_scale, v_scale)


class _Call(NamedTuple):
    key: Operand
    value: Operand
    key_cache: Operand
    value_cache: Operand
    slots: Operand
    k_scale: float
    v_scale: float


def _plan(planner: Planner, call: _Call) -> Plan:
    key, value, slots, cache = call.key, call.value, call.slots, cache_of(call)
    if 0 in key.shape:
        return ()
    tokens, heads, head_dim = key.shape
    itemsize = key.dtype.itemsize
    aligned = all(operand.alignment == 16 for operand in (key, value, *cache.tensors))
    word = 16 if aligned and head_dim * itemsize % 16 == 0 else itemsize
    name, per_word = f"bytes{word}", word // itemsize
    if cache.is_fp8:
        name, per_word = f"{TYPE_NAMES[key.dtype]}_fp8", 1
    kernel = planner.variant("kv_store", name)
    head_words = head_dim // per_word
    return (
        kernel.launch(
            (tokens, *blocks_in_y_and_z(heads * head_words, kernel.threads, "words in a key")),
            key=key,
            value=value,
            **cache.launch_arguments(per_word),
            slots=slots,
            slots_are_int64=slots.dtype is torch.int64,
            key_token_stride=key.strides[0] // per_word,
            key_head_stride=key.strides[1] // per_word,
            value_token_stride=value.strides[0] // per_word,
            value_head_stride=value.strides[1] // per_word,
            heads=heads,
            head_words=head_words,
            **cache.scale_arguments(),
        ),
    )


_store_kv = declare(
    store_kv,
    {
        "key": Spec(FLOATS, "tokens kv_heads head_dim"),
        "value": Spec("key", "tokens kv_heads head_dim"),
        **cache_specs(written=True),
        "slots": Spec(INDICES, "tokens"),
    },
    arguments=_Call,
    check=lambda call: cache_of(call).check(call.key.dtype),
    plan=_plan,
    reference=lambda call: cache_of(call).store(call.key, call.value, call.slots),
)

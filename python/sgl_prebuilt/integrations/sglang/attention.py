"""How a step of SGLang's attends to SGLang's cache.

A decode step takes our one fused kernel, if the cache suits it. Any other step goes through
SGLang's own module, which breaks its graphs there. That calls the backend, and so `prefill`.
"""

from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgl_prebuilt.inference.model.batch import Batch, DecodeBatch, Heads, PrefillBatch
from sgl_prebuilt.integrations.sglang import names
from sgl_prebuilt.integrations.sglang.cache import CacheLayout
from sgl_prebuilt.ops import paged_prefill_attention, store_kv


class _TheirAttention(NamedTuple):
    step: "Step"
    #: SGLang's module, with its projections.
    attention: Any

    def attend(
        self, qkv: Tensor, cos_sin: Tensor, caches: tuple[Tensor, Tensor], heads: Heads
    ) -> Tensor:
        step, core = self.step, self.attention.attn
        widths = [heads.query_heads * core.head_dim, *[core.tp_k_head_num * core.head_dim] * 2]
        sinks = {"sinks": self.attention.sinks} if "sinks" in heads.options else {}

        def their_backend(*_: Any, **__: Any) -> Tensor:
            out: Tensor = core(*qkv.flatten(1).split(widths, 1), step.forward_batch, **sinks)
            return out.reshape(len(qkv), heads.query_heads, -1)

        rotating = PrefillBatch(step.positions, step.no_slots, their_backend)
        return rotating.attend(qkv, cos_sin, caches, heads)


class Step:
    def __init__(self, forward_batch: Any, positions: Tensor, layout: CacheLayout) -> None:
        self.forward_batch, self.positions, self._layout = forward_batch, positions, layout
        self._backend = backend = resolve_name(names.BACKEND)()
        self._seq_lens: Tensor | None = None
        if forward_batch.forward_mode.is_decode() and layout.suits(backend):
            # A graph's padding has slot 0. With no length, it reads and writes nothing.
            is_real = forward_batch.out_cache_loc.bool()
            self._seq_lens = backend.forward_metadata.cache_seqlens_int32 * is_real
            return
        self.no_slots = torch.full_like(positions, -1)
        shape = 2, 1, 1, layout.kv_heads, layout.head_dim
        self._no_cache = positions.new_empty(shape, dtype=layout.dtype).unbind()

    def for_layer(self, attention: Any) -> tuple[Batch, tuple[Tensor, Tensor]]:
        if self._seq_lens is None:
            keys, values = self._no_cache
            return _TheirAttention(self, attention), (keys, values)
        keys, values, table, _ = self._layout.of_layer(self._backend, attention.attn)
        return DecodeBatch(table, self._seq_lens), (keys, values)


class Extend(NamedTuple):
    """The positional arguments of the backend's `forward_extend`."""

    backend: Any
    query: Tensor
    key: Tensor
    value: Tensor
    core: Any
    forward_batch: Any


def prefill(call: Extend, layout: CacheLayout, heads: Heads) -> Tensor:
    """Two launches in place of the backend, whose host time delays a short prompt's first token."""
    backend, query, key, value, core, batch = call
    keys, values, table, has_own_pool = layout.of_layer(backend, core)
    metadata, shape = backend.forward_metadata, (len(query), -1, layout.head_dim)
    slots = metadata.swa_out_cache_loc if has_own_pool else batch.out_cache_loc
    if query.is_cuda and torch.cuda.is_current_stream_capturing():
        slots = slots.masked_fill(slots == 0, -1)  # a full graph's padding, which may hold NaN
    store_kv(key.view(shape), value.view(shape), keys, values, slots[: len(query)])
    out = getattr(batch, "_attn_output", None)  # in a graph, where the next piece reads it
    return paged_prefill_attention(
        *(query.view(shape), keys, values, table.contiguous()),
        *(metadata.cache_seqlens_int32, metadata.cu_seqlens_q, heads.scale),
        out=None if out is None else out.view(shape),
        **heads.options,
    ).flatten(1)

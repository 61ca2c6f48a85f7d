"""How a step of SGLang's attends to SGLang's cache.

A decode step takes our one fused kernel, if FlashAttention's backend has prepared its page table.
Any other step takes SGLang's backend, which knows its own graphs, masks and kinds of cache.
"""

from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgl_prebuilt.inference.model.batch import Batch, DecodeBatch, Heads, PrefillBatch
from sgl_prebuilt.integrations.sglang import names
from sgl_prebuilt.integrations.sglang.reports import report

#: They keep a layer's keys and values as `[slots, kv_heads, head_dim]`. Their subclasses do not.
_PLAIN_POOLS = "MHATokenToKVPool", "SWAKVPool"
_BACKEND_FIELDS = "token_to_kv_pool", "page_size", "use_sliding_window_kv_pool", "forward_metadata"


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
    def __init__(
        self,
        forward_batch: Any,
        positions: Tensor,
        core: Any,
        dtype: torch.dtype,
        counts_from_zero: bool,
    ) -> None:
        """`core` is the RadixAttention of any layer."""
        self.forward_batch, self.positions = forward_batch, positions
        self._backend = backend = resolve_name(names.BACKEND)()
        self._heads = core.tp_k_head_num, core.head_dim
        self._seq_lens: Tensor | None = None
        if forward_batch.forward_mode.is_decode():
            reason = self._why_not_ours(dtype) if counts_from_zero else "the model takes images"
            if not reason:
                # A graph's padding has slot 0. With no length, it reads and writes nothing.
                is_real = forward_batch.out_cache_loc.bool()
                self._seq_lens = backend.forward_metadata.cache_seqlens_int32 * is_real
                return
            report(f"decode steps keep SGLang's attention, because {reason}")
        self.no_slots = torch.full_like(positions, -1)
        self._no_cache = positions.new_empty((2, 1, 1, *self._heads), dtype=dtype).unbind()

    def for_layer(self, attention: Any) -> tuple[Batch, tuple[Tensor, Tensor]]:
        if self._seq_lens is None:
            keys, values = self._no_cache
            return _TheirAttention(self, attention), (keys, values)
        backend, core = self._backend, attention.attn
        keys, values = (
            cache.view(-1, backend.page_size, *self._heads)
            for cache in backend.token_to_kv_pool.get_kv_buffer(core.layer_id)
        )
        metadata = backend.forward_metadata
        has_own_pool = backend.use_sliding_window_kv_pool and core.sliding_window_size > -1
        table = metadata.swa_page_table if has_own_pool else metadata.page_table
        return DecodeBatch(table, self._seq_lens), (keys, values)

    def _why_not_ours(self, dtype: torch.dtype) -> str | None:
        backend = self._backend
        if type(backend) is not resolve_name(names.FLASH_BACKEND):
            return f"its backend is {type(backend).__name__}"
        if moved := [name for name in _BACKEND_FIELDS if not hasattr(backend, name)]:
            return f"its backend has no {moved[0]}"
        pool = backend.token_to_kv_pool
        if type(pool).__name__ not in _PLAIN_POOLS:
            return f"its KV cache is a {type(pool).__name__}"
        keys = pool.get_kv_buffer(0)[0]
        if keys.dtype is not dtype:
            return f"its KV cache is in {keys.dtype}"
        if keys.shape[1:] != self._heads or not keys.is_contiguous():
            return "its KV cache has another layout"
        if backend.use_sliding_window_kv_pool and backend.forward_metadata.swa_page_table is None:
            return "its windows have no page table"
        return None

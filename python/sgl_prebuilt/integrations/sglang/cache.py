"""SGLang's KV cache and page tables, as FlashAttention's backend has prepared them for a step."""

from functools import cache
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgl_prebuilt.integrations.sglang import names
from sgl_prebuilt.integrations.sglang.reports import report

#: They keep a layer's keys and values as `[slots, kv_heads, head_dim]`. Their subclasses do not.
_PLAIN_POOLS = "MHATokenToKVPool", "SWAKVPool"
_BACKEND_FIELDS = "token_to_kv_pool", "page_size", "use_sliding_window_kv_pool", "forward_metadata"


class LayerCache(NamedTuple):
    keys: Tensor
    values: Tensor
    page_table: Tensor
    #: Layers with a window may have a pool of their own, in which a token has another slot.
    has_own_pool: bool


class CacheLayout(NamedTuple):
    """What our kernels need the cache to be."""

    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    #: Whether a token's position is its place in its sequence, and it sees no later token.
    is_text_only: bool

    def suits(self, backend: Any) -> bool:
        """If not, the user is told why."""
        reason = _why_unsuitable(self, backend)
        if not reason and backend.use_sliding_window_kv_pool:
            has_table = backend.forward_metadata.swa_page_table is not None
            reason = None if has_table else "its windows have no page table"
        if reason:
            report(f"SGLang's attention stays, because {reason}")
        return not reason

    def of_layer(self, backend: Any, core: Any) -> LayerCache:
        """`core` is the layer's RadixAttention."""
        keys, values = backend.token_to_kv_pool.get_kv_buffer(core.layer_id)
        shape = -1, backend.page_size, self.kv_heads, self.head_dim
        metadata = backend.forward_metadata
        has_own_pool = backend.use_sliding_window_kv_pool and core.sliding_window_size > -1
        table = metadata.swa_page_table if has_own_pool else metadata.page_table
        return LayerCache(keys.view(shape), values.view(shape), table, has_own_pool)


@cache  # a prefill asks in every layer
def _why_unsuitable(layout: CacheLayout, backend: Any) -> str | None:
    if not layout.is_text_only:
        return "the model takes images"
    if type(backend) is not resolve_name(names.FLASH_BACKEND):
        return f"its backend is {type(backend).__name__}"
    if moved := [name for name in _BACKEND_FIELDS if not hasattr(backend, name)]:
        return f"its backend has no {moved[0]}"
    pool = backend.token_to_kv_pool
    if type(pool).__name__ not in _PLAIN_POOLS:
        return f"its KV cache is a {type(pool).__name__}"
    keys = pool.get_kv_buffer(0)[0]
    if keys.dtype is not layout.dtype:
        return f"its KV cache is in {keys.dtype}"
    if keys.shape[1:] != (layout.kv_heads, layout.head_dim) or not keys.is_contiguous():
        return "its KV cache has another layout"
    return None

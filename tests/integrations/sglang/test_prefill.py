"""The plugin's prefill, as SGLang's graphs call it: with a buffer for the result, and padding."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from sgl_prebuilt.inference.model.batch import Heads
from sgl_prebuilt.integrations.sglang.attention import Extend, prefill
from sgl_prebuilt.integrations.sglang.cache import CacheLayout

HEADS, KV_HEADS, DIM, PAGES, TOKENS, PADDED = 4, 2, 64, 64, 21, 32


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("has_own_pool", [False, True])
def test_it_stores_the_tokens_and_fills_the_graphs_buffer(device, page_size, has_own_pool):
    torch.manual_seed(0)
    dtype, widths = torch.bfloat16, [count * DIM for count in (HEADS, KV_HEADS, KV_HEADS)]
    q, k, v = torch.randn(PADDED, sum(widths)).to(device, dtype)[:TOKENS].split(widths, 1)
    caches = torch.zeros(2, PAGES * page_size, KV_HEADS, DIM, dtype=dtype, device=device)
    places = torch.arange(PADDED, device=device)
    tables = torch.randperm(PAGES, device=device).int().view(2, 1, -1)
    slots = [
        table[0, places // page_size].long() * page_size + places % page_size for table in tables
    ]
    metadata = SimpleNamespace(
        page_table=tables[0],
        swa_page_table=tables[1],
        swa_out_cache_loc=slots[1],
        cache_seqlens_int32=tables.new_tensor([TOKENS]),
        cu_seqlens_q=tables.new_tensor([0, TOKENS]),
    )
    backend = SimpleNamespace(
        token_to_kv_pool=SimpleNamespace(get_kv_buffer=lambda _: caches.unbind()),
        page_size=page_size,
        forward_metadata=metadata,
        use_sliding_window_kv_pool=has_own_pool,
    )
    buffer = q.new_zeros(PADDED, HEADS * DIM)
    batch = SimpleNamespace(out_cache_loc=slots[0][:TOKENS], _attn_output=buffer[:TOKENS])
    core = SimpleNamespace(layer_id=0, sliding_window_size=PADDED)
    heads = Heads(HEADS, (None, None), 0, 0, DIM**-0.5, {}, {})

    layout = CacheLayout(KV_HEADS, DIM, dtype, is_text_only=True)
    out = prefill(Extend(backend, q, k, v, core, batch), layout, heads)

    by_head = (part.unflatten(1, (-1, DIM)).transpose(0, 1).float() for part in (q, k, v))
    expected = scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
    assert out.data_ptr() == buffer.data_ptr() and not buffer[TOKENS:].any()
    torch.testing.assert_close(
        out.float(), expected.transpose(0, 1).flatten(1), atol=0.02, rtol=0.02
    )
    assert torch.equal(caches[0, slots[has_own_pool][:TOKENS]].flatten(1), k)
    assert caches[0].flatten(1).any(1).sum() == TOKENS

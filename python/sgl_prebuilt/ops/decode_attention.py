"""Attention of one new token per sequence over a paged KV cache."""

import math

import torch
from torch import Tensor

from sgl_prebuilt.ops.kv_store import CACHE_SHAPE, check_caches
from sgl_prebuilt.ops.rows import ceil_div, empty_like
from sgl_prebuilt.runtime.contract import FLOATS, INT32, Spec
from sgl_prebuilt.runtime.device import Device, Plan
from sgl_prebuilt.runtime.op import declare
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout, Scratch

MAX_HEAD_DIM = 256
_MAX_LENGTH = 2**30  # leaves room in the kernel's 32-bit token arithmetic


def paged_decode_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    scale: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`softmax(scale * q . K) V` over the first `seq_lens[i]` tokens on the pages `page_table[i]`.

    `query` is `[batch, heads, head_dim]`, and the caches are as for `store_kv`. `scale` defaults to
    `head_dim ** -0.5`. Tokens on a page that the cache does not have are left out, and a sequence
    with no tokens gives zeros.
    """
    if out is None:
        out = empty_like(query)
    _paged_decode_attention(query, key_cache, value_cache, page_table, seq_lens, scale, out)
    return out


def _check(
    query: Layout, key_cache: Layout, value_cache: Layout, table: Layout, *_others: object
) -> None:
    check_caches(key_cache, value_cache)
    _, heads, head_dim = query.shape
    _, page_size, kv_heads, _ = key_cache.shape
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(
            f"the heads of query must be a multiple of {kv_heads} KV heads, got {heads}"
        )
    if not 0 < head_dim <= MAX_HEAD_DIM:
        raise ValueError(f"the head_dim of query must be from 1 to {MAX_HEAD_DIM}, got {head_dim}")
    if table.shape[1] * page_size > _MAX_LENGTH:
        raise ValueError(
            f"a row of page_table may span {_MAX_LENGTH} tokens, got {table.shape[1] * page_size}"
        )


def _plan(
    device: Device,
    query: Layout,
    key_cache: Layout,
    value_cache: Layout,
    table: Layout,
    seq_lens: Layout,
    scale: float | None,
    out: Layout,
) -> Plan:
    if 0 in query.shape:
        return ()
    batch, heads, head_dim = query.shape
    pages, page_size, kv_heads, _ = key_cache.shape
    dtype = TYPE_NAMES[query.dtype]
    aligned = query.alignment == key_cache.alignment == value_cache.alignment == 16
    if aligned and head_dim % 8 == 0 and dtype != "fp32":
        shape = f"dim{max(64, 1 << (head_dim - 1).bit_length())}"
    else:
        shape = "general"
    attention = device.function("decode_attention", f"{dtype}_{shape}")
    merge = device.function("decode_attention_merge", dtype)

    # Split sequences only until one wave of blocks fills the GPU.
    group, max_length = heads // kv_heads, table.shape[1] * page_size
    head_tiles = kv_heads * ceil_div(group, attention.constants["kHeadsPerBlock"])
    wave = device.gpu.multiprocessors * attention.constants["kResidentBlocks"]
    wanted = wave // (batch * head_tiles)
    useful = ceil_div(max_length, attention.constants["kMinChunk"])
    splits = max(min(wanted, useful, merge.constants["kMaxSplits"]), 1)

    parts, memory = batch * heads * splits, Scratch()
    scratch: tuple[Layout | None, ...] = (None, None)
    if splits > 1:
        scratch = memory.tensor(torch.float32, parts, head_dim), memory.tensor(torch.float32, parts)
    first = attention.launch(
        (batch, head_tiles, splits),
        *(out, *scratch, query, key_cache, value_cache, table, seq_lens),
        *(*out.strides[:2], *query.strides[:2], *key_cache.strides[:3], table.strides[0]),
        *(pages, page_size, max_length, heads, group, head_dim),
        _scale(scale, head_dim) * math.log2(math.e),
    )
    if splits == 1:
        return (first,)
    sizes = (*out.strides[:2], max_length, splits, head_dim)
    return first, merge.launch((batch, heads), out, *scratch, seq_lens, *sizes)


def _scale(scale: float | None, head_dim: int) -> float:
    return 1 / math.sqrt(head_dim) if scale is None else scale


def _reference(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    table: Tensor,
    seq_lens: Tensor,
    scale: float | None,
    out: Tensor,
) -> None:
    pages, page_size, kv_heads, head_dim = key_cache.shape
    for i, length in enumerate(seq_lens.tolist()):
        tokens = torch.arange(min(max(length, 0), table.shape[1] * page_size))
        page = table[i, tokens // page_size].long()
        present = (page >= 0) & (page < pages)
        where = page[present], tokens[present] % page_size
        grouped = query[i].float().unflatten(0, (kv_heads, -1))
        scores = grouped @ key_cache[where].float().permute(1, 2, 0) * _scale(scale, head_dim)
        out[i] = (scores.softmax(-1) @ value_cache[where].float().transpose(0, 1)).flatten(0, 1)


_paged_decode_attention = declare(
    paged_decode_attention,
    {
        "query": Spec(FLOATS, "batch heads head_dim"),
        "key_cache": Spec("query", CACHE_SHAPE),
        "value_cache": Spec("query", CACHE_SHAPE),
        "page_table": Spec(INT32, "batch max_pages"),
        "seq_lens": Spec(INT32, "batch"),
        "out": Spec("query", "batch heads head_dim", written=True),
    },
    check=_check,
    plan=_plan,
    reference=_reference,
)

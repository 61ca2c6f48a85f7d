"""Attention of one new token per sequence over a paged KV cache."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sgl_prebuilt.ops.attention.attention_splits import PartialResults
from sgl_prebuilt.ops.attention.kv_store import CACHE_SHAPE, check_caches
from sgl_prebuilt.ops.common.rows import ceil_div, empty_like
from sgl_prebuilt.runtime.contract import FLOATS, INT32, Spec
from sgl_prebuilt.runtime.op import declare
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout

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

    `page_table` `[batch, max_pages]` and `seq_lens` `[batch]` are int32. Aligned bf16 and fp16
    heads whose size is a multiple of 8 use tensor cores. The kernel itself splits long sequences,
    so a launch that is captured in a CUDA graph works for every length.
    """
    if out is None:
        out = empty_like(query)
    _paged_decode_attention(query, key_cache, value_cache, page_table, seq_lens, scale, out)
    return out


def check_attention(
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
            f"a row of page_table may cover at most {_MAX_LENGTH} tokens, "
            f"got {table.shape[1] * page_size}"
        )


class NewToken(NamedTuple):
    """What the kernel needs to rotate and store each sequence's last token itself."""

    cos_sin: Layout | None = None
    query_gains: Layout | None = None
    key_gains: Layout | None = None
    eps: float = 0.0


def plan_decode_attention(
    planner: Planner,
    query: Layout,
    key_cache: Layout,
    value_cache: Layout,
    table: Layout,
    seq_lens: Layout,
    scale: float | None,
    out: Layout,
    token: NewToken | None = None,
) -> Plan:
    """With `token`, `query` also has the key heads and the value heads."""
    if 0 in out.shape:
        return ()
    batch, heads, head_dim = out.shape
    angles, query_gains, key_gains, eps = token or NewToken()
    pages, page_size, kv_heads, _ = key_cache.shape
    dtype = TYPE_NAMES[query.dtype]
    group, max_length = heads // kv_heads, table.shape[1] * page_size
    attention = planner.variant(
        "decode_attention", f"{dtype}_{_shape(planner, query, key_cache, value_cache)}"
    )
    head_tiles = kv_heads * ceil_div(group, attention.constants["kHeadsPerBlock"])
    blocks, multiprocessors = batch * head_tiles, planner.device.gpu.multiprocessors
    if attention.constants["kTensorCores"] and blocks <= multiprocessors // 4:
        attention = planner.variant(
            "decode_attention", f"{dtype}_dim{attention.constants['kDim']}_wide"
        )

    # Split sequences only until one wave of blocks fills the GPU.
    wanted = multiprocessors * attention.constants["kResidentBlocks"] // blocks
    min_chunk = attention.constants["kMinChunk"]
    partial = PartialResults(planner, out, min(wanted, ceil_div(max_length, min_chunk)))
    first = attention.launch(
        (blocks, partial.splits),
        out=out,
        parts=partial.parts,
        log_masses=partial.log_masses,
        query=query,
        key_cache=key_cache,
        value_cache=value_cache,
        page_table=table,
        seq_lens=seq_lens,
        cos_sin=angles,
        query_gains=query_gains,
        key_gains=key_gains,
        out_batch_stride=out.strides[0],
        out_head_stride=out.strides[1],
        query_batch_stride=query.strides[0],
        query_head_stride=query.strides[1],
        page_stride=key_cache.strides[0],
        token_stride=key_cache.strides[1],
        head_stride=key_cache.strides[2],
        table_stride=table.strides[0],
        cos_sin_stride=angles.strides[0] if angles else 0,
        cached_positions=angles.shape[0] if angles else 0,
        pages=pages,
        page_size=page_size,
        max_length=max_length,
        query_heads=heads,
        group=group,
        head_dim=head_dim,
        takes_qkv=token is not None,
        eps=eps,
        scale=attention_scale(scale, head_dim) * math.log2(math.e),
    )
    return first, *partial.plan_merge(seq_lens, max_length, min_chunk)


def _shape(planner: Planner, query: Layout, key_cache: Layout, value_cache: Layout) -> str:
    head_dim = query.shape[2]
    aligned = query.alignment == key_cache.alignment == value_cache.alignment == 16
    # The kernel counts offsets in vectors of 8, in 32 bits.
    extent = sum(
        size * stride for size, stride in zip(key_cache.shape[:2], key_cache.strides, strict=False)
    )
    if aligned and head_dim % 8 == 0 and query.dtype.itemsize == 2 and extent < 2**35 - 8:
        return f"dim{planner.smallest('decode_attention', 'kDim', head_dim)}"
    return "general"


def attention_scale(scale: float | None, head_dim: int) -> float:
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
    for i, length in enumerate(seq_lens.tolist()):
        out[i : i + 1] = attend_to_pages(
            query[i : i + 1], key_cache, value_cache, table[i], length, scale
        )


def attend_to_pages(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    pages: Tensor,
    length: int,
    scale: float | None,
) -> Tensor:
    """The reference for one sequence, whose last tokens are `query`."""
    capacity, page_size, kv_heads, head_dim = key_cache.shape
    length = min(max(length, 0), len(pages) * page_size)
    tokens = torch.arange(length)
    page = pages[tokens // page_size].long()
    present = (page >= 0) & (page < capacity)
    where = page[present], tokens[present] % page_size
    grouped = query.float().unflatten(1, (kv_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, key_cache[where].float())
    unseen = tokens[present] > torch.arange(length - len(query), length)[:, None]
    scores = (scores * attention_scale(scale, head_dim)).masked_fill(unseen, -math.inf)
    weights = scores.softmax(-1)
    # softmax's own sum drifts over a long context, by more on a CPU with narrower vectors.
    weights = weights.div_(weights.sum(-1, keepdim=True)).masked_fill_(unseen, 0)
    return torch.einsum("hgqk,khd->qhgd", weights, value_cache[where].float()).flatten(1, 2)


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
    check=check_attention,
    plan=plan_decode_attention,
    reference=_reference,
)

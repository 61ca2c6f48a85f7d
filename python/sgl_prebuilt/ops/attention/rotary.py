"""Rotary position embedding."""

import torch
from torch import Tensor

from sgl_prebuilt.ops.common.rows import blocks_in_y_and_z
from sgl_prebuilt.runtime.contract import FLOATS, INDICES, Spec
from sgl_prebuilt.runtime.op import declare
from sgl_prebuilt.runtime.planner import Plan, Planner
from sgl_prebuilt.runtime.tensors import TYPE_NAMES, Layout


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> None:
    """Rotates `query` and `key` in place; each is `[tokens, heads * head_size]` or 3-D.

    A row of `cos_sin_cache` is the cosines, then the sines, and may cover only the start of a
    head. A token whose position is not in the cache is left as it is.

    `positions` is `[tokens]`, `key` may be None, and the cache is fp32 or of the query's type.
    """
    _rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox)


def _check(
    positions: Layout, query: Layout, key: Layout | None, head_size: int, cache: Layout, _: bool
) -> None:
    rotated = cache.shape[1]
    if rotated % 2 or not 0 < rotated <= head_size:
        raise ValueError(
            f"the width of cos_sin_cache must be even, and from 2 to head_size = {head_size}, "
            f"got {rotated}"
        )
    if cache.dtype not in (query.dtype, torch.float32):
        raise TypeError(f"cos_sin_cache must be {query.dtype} or torch.float32, got {cache.dtype}")
    tokens = positions.shape[0]
    for name, layout in (("query", query), ("key", key)):
        if layout is None:
            continue
        shape = layout.shape
        flat = len(shape) == 2 and shape[1] % head_size == 0
        if shape[0] != tokens or not (flat or shape[2:] == (head_size,)):
            raise ValueError(
                f"{name} must have shape [{tokens}, heads * {head_size}] or "
                f"[{tokens}, heads, {head_size}], got {list(shape)}"
            )


def _heads(layout: Layout | None, head_size: int) -> tuple[int, int, int]:
    """The number of heads, the token stride and the head stride."""
    if layout is None:
        return 0, 0, 0
    if len(layout.shape) == 2:
        return layout.shape[1] // head_size, layout.strides[0], head_size
    return layout.shape[1], layout.strides[0], layout.strides[1]


def _plan(
    planner: Planner,
    positions: Layout,
    query: Layout,
    key: Layout | None,
    head_size: int,
    cache: Layout,
    is_neox: bool,
) -> Plan:
    tokens, pairs = positions.shape[0], cache.shape[1] // 2
    if not tokens:
        return ()
    aligned = query.alignment == (key or query).alignment == cache.alignment == 16
    shape = "vector" if aligned and pairs % 8 == head_size % 8 == 0 else "general"
    types = f"{TYPE_NAMES[query.dtype]}_{TYPE_NAMES[cache.dtype]}"
    kernel = planner.variant("rotary", f"{types}_{'neox' if is_neox else 'gptj'}_{shape}")
    query_heads, query_token_stride, query_head_stride = _heads(query, head_size)
    key_heads, key_token_stride, key_head_stride = _heads(key, head_size)
    items = (query_heads + key_heads) * pairs // kernel.constants["kVec"]
    return (
        kernel.launch(
            (tokens, *blocks_in_y_and_z(items, kernel.threads, "pairs in a token")),
            positions=positions,
            query=query,
            key=key,
            cos_sin=cache,
            positions_are_int64=positions.dtype is torch.int64,
            query_token_stride=query_token_stride,
            query_head_stride=query_head_stride,
            key_token_stride=key_token_stride,
            key_head_stride=key_head_stride,
            cos_sin_stride=cache.strides[0],
            cached_positions=cache.shape[0],
            query_heads=query_heads,
            key_heads=key_heads,
            pairs=pairs,
        ),
    )


def rotary_reference(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cache: Tensor,
    is_neox: bool,
) -> None:
    known = (positions >= 0) & (positions < len(cache))
    cos, sin = cache[positions[known], None].float().tensor_split(2, dim=-1)
    pairs = cache.shape[1] // 2
    firsts = slice(0, pairs) if is_neox else slice(0, 2 * pairs, 2)
    seconds = slice(pairs, 2 * pairs) if is_neox else slice(1, 2 * pairs, 2)
    for tensor in (query, key):
        if tensor is None:
            continue
        heads = tensor if tensor.dim() == 3 else tensor.unflatten(1, (-1, head_size))
        x, y = heads[known, :, firsts].float(), heads[known, :, seconds].float()
        heads[known, :, firsts] = (x * cos - y * sin).to(tensor.dtype)
        heads[known, :, seconds] = (y * cos + x * sin).to(tensor.dtype)


_rotary_embedding = declare(
    rotary_embedding,
    {
        "positions": Spec(INDICES, "tokens"),
        "query": Spec(FLOATS, "* query_width", written=True),
        "key": Spec("query", "* key_width", written=True),
        "cos_sin_cache": Spec(FLOATS, "positions rotated"),
    },
    check=_check,
    plan=_plan,
    reference=rotary_reference,
)

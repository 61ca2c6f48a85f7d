"""Paged attention beside FlashAttention 3 on the same pages, and torch's on an unpaged cache."""

import random
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

import sgl_prebuilt as sp
from benchmarks.common.tensors import randn
from benchmarks.drawn.contest import OURS, Contest, Entrant, Entrants, copies_of
from benchmarks.drawn.models import MOST_TOKENS, Model, draw_model, draw_size

_PAGE_SIZES = [2**power for power in range(9)]
#: Of one layer's keys and values. A whole model's must fit the GPU.
_MOST_CACHED_BYTES = 2**30
#: Those of gpt-oss, Gemma 3 and Mistral.
_WINDOWS = 128, 512, 1024, 4096


class Attention(NamedTuple):
    model: Model
    page_size: int
    #: Each sequence's new tokens, and its length with them.
    new: tuple[int, ...]
    lengths: tuple[int, ...]
    is_decoding: bool
    window: int | None = None
    has_sinks: bool = False

    def __str__(self) -> str:
        model, cached = self.model, sum(self.lengths) - sum(self.new)
        return (
            f"{model.name}: {model.heads}/{model.kv_heads} heads of {model.head_dim}, pages of "
            f"{self.page_size}, batch {len(self.new)}, {sum(self.new)} tokens after {cached}"
            + f", window of {self.window}" * bool(self.window)
            + ", sinks" * self.has_sinks
        )

    def contest(self, device: str) -> Contest:
        model, sequences = self.model, list(zip(self.new, self.lengths, strict=True))
        window = self.window or max(self.lengths)
        read = sum(min(length, new + window - 1) for new, length in sequences)
        size = read * _bytes_per_token(model)
        batch = _Batch(self, copies_of(size, device), device)
        entrants: Entrants = {OURS: batch.ours, "FA3": batch.flash}
        # With fewer queries than keys, only one query needs no mask.
        if not self.window and len(set(sequences)) == 1 and self.new[0] in (1, self.lengths[0]):
            entrants["cuDNN"] = partial(batch.unpaged, SDPBackend.CUDNN_ATTENTION)
            entrants["SDPA"] = partial(batch.unpaged, SDPBackend.FLASH_ATTENTION)
        pairs = sum(min(n - back, window) for new, n in sequences for back in range(new))
        operations = 4 * pairs * model.heads * model.head_dim
        size += 2 * batch.query.nbytes
        return Contest(entrants, len(batch.caches), batch.expected(), operations, size)


def draw_prefill(draw: random.Random) -> Attention:
    model, tokens = draw_model(draw), draw_size(draw, MOST_TOKENS)
    batch = draw_size(draw, min(tokens, 64))
    new = _spread(draw, batch, tokens // batch)
    longest_prefix = min(MOST_TOKENS, _most_cached(model) // batch)
    prefixes = (
        [draw_size(draw, longest_prefix) for _ in new] if draw.random() < 0.5 else [0] * batch
    )
    lengths = tuple(count + prefix for count, prefix in zip(new, prefixes, strict=True))
    return Attention(model, draw.choice(_PAGE_SIZES), new, lengths, False)


def draw_decode(draw: random.Random) -> Attention:
    model, batch = draw_model(draw), draw_size(draw, 256)
    length = 16 * draw_size(draw, min(MOST_TOKENS, _most_cached(model) // batch) // 16)
    lengths = _spread(draw, batch, length)
    return Attention(model, draw.choice(_PAGE_SIZES), (1,) * batch, lengths, True)


def draw_windowed(
    draw: random.Random, draw_whole: Callable[[random.Random], Attention]
) -> Attention:
    """The window hides some keys. Half of the shapes have sinks too."""
    while True:
        shape, window = draw_whole(draw), draw.choice(_WINDOWS)
        if window < max(shape.lengths):
            return shape._replace(window=window, has_sinks=draw.random() < 0.5)


def _spread(draw: random.Random, batch: int, mean: int) -> tuple[int, ...]:
    """Two in three batches are ragged."""
    if draw.random() < 1 / 3:
        return (mean,) * batch
    shares = [draw.expovariate(1) for _ in range(batch)]
    return tuple(1 + int(batch * (mean - 1) * share / sum(shares)) for share in shares)


def _bytes_per_token(model: Model) -> int:
    return 4 * model.kv_heads * model.head_dim


def _most_cached(model: Model) -> int:
    return _MOST_CACHED_BYTES // _bytes_per_token(model)


class _Batch:
    def __init__(self, shape: Attention, copies: int, device: str) -> None:
        model, self._shape = shape.model, shape
        counts = [-(-length // shape.page_size) for length in shape.lengths]
        pages = torch.randperm(sum(counts), device=device).int().split(counts)
        self._table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True)
        self._lengths = self._table.new_tensor(shape.lengths)
        self._starts = self._table.new_tensor([0, *accumulate(shape.new)])
        self.query = randn(sum(shape.new), model.heads, model.head_dim, device=device)
        sizes = sum(counts), shape.page_size, model.kv_heads, model.head_dim
        self.caches = [tuple(randn(2, *sizes, device=device)) for _ in range(copies)]
        self._sinks = 4 * randn(model.heads, device=device) if shape.has_sinks else None

    def ours(self) -> Entrant:
        window, sinks = self._shape.window, None if self._sinks is None else self._sinks.float()

        def call(copy: int) -> Tensor:
            keys, values = self.caches[copy]
            given = self.query, keys, values, self._table, self._lengths
            if self._shape.is_decoding:
                return sp.paged_decode_attention(*given, window=window, sinks=sinks)
            return sp.paged_prefill_attention(*given, self._starts, window=window, sinks=sinks)

        return call

    def flash(self) -> Entrant:
        from sgl_kernel.flash_attn import flash_attn_with_kvcache

        attend = partial(
            flash_attn_with_kvcache,
            page_table=self._table,
            cache_seqlens=self._lengths,
            cu_seqlens_q=self._starts,
            max_seqlen_q=max(self._shape.new),
            causal=True,
            # It counts the keys before the query's own.
            window_size=(self._shape.window - 1, 0) if self._shape.window else (-1, -1),
            sinks=self._sinks,
        )
        return lambda copy: attend(self.query, *self.caches[copy])

    def unpaged(self, backend: SDPBackend) -> Entrant:
        batch, new, length = len(self._table), self._shape.new[0], self._shape.lengths[0]
        query = self.query.unflatten(0, (batch, new)).transpose(1, 2)
        dense = [
            [cache[self._table].flatten(1, 2)[:, :length].transpose(1, 2) for cache in pair]
            for pair in self.caches
        ]

        def call(copy: int) -> Tensor:
            keys, values = dense[copy]
            with sdpa_kernel(backend):
                out = scaled_dot_product_attention(
                    query, keys, values, is_causal=new > 1, enable_gqa=True
                )
            return out.transpose(1, 2).flatten(0, 1)

        return call

    def expected(self) -> Tensor:
        shape, results = self._shape, []
        group = shape.model.heads // shape.model.kv_heads
        for query, pages, length in zip(
            self.query.split(list(shape.new)), self._table, shape.lengths, strict=True
        ):
            used = pages[: -(-length // shape.page_size)]
            keys, values = (
                cache[used].flatten(0, 1)[:length].repeat_interleave(group, 1)
                for cache in self.caches[0]
            )
            q, k, v = (tensor.transpose(0, 1)[None] for tensor in (query, keys, values))
            if shape.window:
                out = _windowed(q, k, v, shape.window, self._sinks)
            else:
                out = scaled_dot_product_attention(q, k, v, causal_lower_right(len(query), length))
            results.append(out[0].transpose(0, 1))
        return torch.cat(results)


def _windowed(
    query: Tensor, keys: Tensor, values: Tensor, window: int, sinks: Tensor | None
) -> Tensor:
    """Plain attention on [1, heads, tokens, head_dim], in slices so that the scores fit."""
    columns = torch.arange(keys.size(2), device=keys.device)
    keys, values, parts = keys.float(), values.float(), []
    for rows, own in zip(query.split(256, 2), columns[-query.size(2) :].split(256), strict=True):
        back = own[:, None] - columns
        scores = rows.float() @ keys.mT / rows.size(3) ** 0.5
        scores = scores.masked_fill((back < 0) | (back >= window), -torch.inf)
        total = scores.logsumexp(3, keepdim=True)
        if sinks is not None:
            total = total.logaddexp(sinks.float()[:, None, None])
        parts.append((scores - total).exp() @ values)
    return torch.cat(parts, 2)

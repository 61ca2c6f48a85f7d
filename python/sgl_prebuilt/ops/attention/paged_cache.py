"""A paged KV cache and a batch's place in it. paged_cache.cuh has the same two values."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgl_prebuilt.ops.common.fp8_scales import FP8
from sgl_prebuilt.ops.common.rows import ceil_div, fits_vectors
from sgl_prebuilt.runtime.contract import FLOAT32, FLOATS, INT32, Spec
from sgl_prebuilt.runtime.op import Operand

MAX_HEAD_DIM = 256
_MAX_LENGTH = 2**30  # leaves room in the kernels' 32-bit token arithmetic
#: Of an FP8 cache.
LEAST_SCALE, MOST_SCALE = 1e-20, 1e20

SEQUENCES_SPECS = {"page_table": Spec(INT32, "batch max_pages"), "seq_lens": Spec(INT32, "batch")}
SINKS = Spec(FLOAT32, "heads")


def cache_specs(written: bool = False) -> dict[str, Spec]:
    """The contract of an op's caches. PagedCache.check has the rest."""
    spec = Spec((*FLOATS, FP8), "pages page_size kv_heads head_dim", written)
    return {"key_cache": spec, "value_cache": spec._replace(dtype="key_cache")}


class PagedCache(NamedTuple):
    keys: Operand
    values: Operand
    #: What an FP8 cache's keys and values are multiplied by when they are read.
    key_scale: float = 1.0
    value_scale: float = 1.0

    @property
    def tensors(self) -> tuple[Operand, Operand]:
        return self.keys, self.values

    @property
    def is_fp8(self) -> bool:
        return self.keys.dtype is FP8

    @property
    def pages(self) -> int:
        return self.keys.shape[0]  # type: ignore[no-any-return]

    @property
    def page_size(self) -> int:
        return self.keys.shape[1]  # type: ignore[no-any-return]

    @property
    def kv_heads(self) -> int:
        return self.keys.shape[2]  # type: ignore[no-any-return]

    def check(self, dtype: torch.dtype) -> None:
        """`dtype` is that of the tokens."""
        keys, values = self.tensors
        if keys.dtype not in (dtype, FP8):
            raise TypeError(
                f"key_cache must be {dtype} like the tokens, or {FP8}, got {keys.dtype}"
            )
        for name, scale in (("k_scale", self.key_scale), ("v_scale", self.value_scale)):
            if not (LEAST_SCALE <= scale <= MOST_SCALE if self.is_fp8 else scale == 1):
                raise ValueError(
                    f"{name} must be from {LEAST_SCALE} to {MOST_SCALE} for an FP8 cache, "
                    f"and 1 for any other, got {scale}"
                )
        if self.page_size == 0:
            raise ValueError(
                f"key_cache must have a page_size of 1 or more, got {list(keys.shape)}"
            )
        for size, a, b in zip(keys.shape, keys.strides, values.strides, strict=True):
            if size > 1 and a != b:
                raise ValueError(
                    f"value_cache must have the strides of key_cache, {keys.strides}, "
                    f"got {values.strides}"
                )

    def fits_vectors(self) -> bool:
        """Whether a kernel can copy it 16 bytes at a time, and count those in 32 bits."""
        keys = self.keys
        extent = self.pages * keys.strides[0] + self.page_size * keys.strides[1]
        return (
            fits_vectors(keys.shape[3], *self.tensors) and extent * keys.dtype.itemsize < 2**36 - 16
        )

    def launch_arguments(self, per_word: int = 1) -> dict[str, Any]:
        """The strides count words of so many elements."""
        page_stride, token_stride, head_stride, _ = self.keys.strides
        page_bits = (self.page_size - 1).bit_length()
        return {
            "key_cache": self.keys,
            "value_cache": self.values,
            "page_stride": page_stride // per_word,
            "token_stride": token_stride // per_word,
            "head_stride": head_stride // per_word,
            "pages": self.pages,
            "page_size": self.page_size,
            # position * page_inverse >> 31 + page_bits is position // page_size, below 2**31.
            "page_inverse": ceil_div(2 ** (31 + page_bits), self.page_size),
            "page_bits": page_bits,
        }

    def scale_arguments(self) -> dict[str, Any]:
        return {"key_scale": self.key_scale, "value_scale": self.value_scale}

    def store(self, key: Tensor, value: Tensor, slots: Tensor) -> None:
        kept, where = self._locate(slots.long())
        if self.is_fp8:
            largest = torch.finfo(FP8).max
            key, value = (
                (given.float() / torch.tensor([scale])).clamp(-largest, largest).to(FP8)
                for given, scale in ((key, self.key_scale), (value, self.value_scale))
            )
        self.keys[where], self.values[where] = key[kept], value[kept]

    def gather(self, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Which of `slots` the cache has, and their keys and values in fp32."""
        kept, where = self._locate(slots)
        keys, values = self.keys[where].float(), self.values[where].float()
        return kept, keys * self.key_scale, values * self.value_scale

    def _locate(self, slots: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        kept = (slots >= 0) & (slots < self.pages * self.page_size)
        return kept, (slots[kept] // self.page_size, slots[kept] % self.page_size)


class Sequences(NamedTuple):
    cache: PagedCache
    page_table: Operand
    lengths: Operand
    #: A query sees at most so many keys, of which its own is the last.
    window: int | None = None

    @property
    def batch(self) -> int:
        return self.page_table.shape[0]  # type: ignore[no-any-return]

    @property
    def max_length(self) -> int:
        """All that a plan knows of the lengths. A longer one counts as this."""
        return self.page_table.shape[1] * self.cache.page_size  # type: ignore[no-any-return]

    @property
    def most_seen(self) -> int:
        """The most keys that one query can see."""
        return min(self.max_length, self.window or self.max_length)

    @property
    def hides_keys(self) -> bool:
        """Whether a sequence can outgrow the window."""
        return self.most_seen < self.max_length

    def check(self, dtype: torch.dtype, heads: int, head_dim: int) -> None:
        """That queries with these heads can attend to them."""
        self.cache.check(dtype)
        if self.window is not None and self.window < 1:
            raise ValueError(f"window must be at least 1, or None for no limit, got {self.window}")
        if (kv_heads := self.cache.kv_heads) == 0 or heads % kv_heads:
            raise ValueError(
                f"the heads of query must be a multiple of {kv_heads} KV heads, got {heads}"
            )
        if not 0 < head_dim <= MAX_HEAD_DIM:
            raise ValueError(
                f"the head_dim of query must be from 1 to {MAX_HEAD_DIM}, got {head_dim}"
            )
        if self.max_length > _MAX_LENGTH:
            raise ValueError(
                f"a row of page_table may cover at most {_MAX_LENGTH} tokens, got {self.max_length}"
            )

    def launch_arguments(self) -> dict[str, Any]:
        """Without the cache's."""
        return {
            "page_table": self.page_table,
            "seq_lens": self.lengths,
            "table_stride": self.page_table.strides[0],
            "max_length": self.max_length,
            "batch": self.batch,
            "window": self.most_seen,
        }

    def slots_of(self, sequence: int) -> Tensor:
        """Each token's slot. The cache does not have those on a missing page."""
        size = self.cache.page_size
        positions = torch.arange(min(max(int(self.lengths[sequence]), 0), self.max_length))
        pages: Tensor = self.page_table[sequence, positions // size]
        return pages.long() * size + positions % size


def cache_of(call: Any) -> PagedCache:
    """`call` is an op's arguments, with those of `cache_specs` and their scales."""
    return PagedCache(call.key_cache, call.value_cache, call.k_scale, call.v_scale)


def sequences_of(call: Any) -> Sequences:
    """It also has those of `SEQUENCES_SPECS`, and a window."""
    return Sequences(cache_of(call), call.page_table, call.seq_lens, call.window)

"""How a step's tokens attend: whole prompts to themselves, or one token each to the cache."""

from dataclasses import dataclass
from itertools import groupby
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from sgl_prebuilt.ops import paged_decode_attention

# Not cuDNN, which compiles a kernel for each new length.
_PREBUILT_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Attention(Protocol):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, caches: tuple[Tensor, Tensor], scale: float
    ) -> Tensor:
        """All are `[tokens, heads, head_dim]`; `key` and `value` are in the caches already."""


@dataclass(frozen=True)
class PrefillAttention:
    #: Of the prompts, which lie end to end.
    lengths: list[int]

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, caches: tuple[Tensor, Tensor], scale: float
    ) -> Tensor:
        if query.is_cuda and query.dtype == torch.float32:
            # The only fp32 backend with linear memory wants as many KV heads as query heads.
            group = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        outputs, start = [], 0
        with sdpa_kernel(_PREBUILT_BACKENDS):
            for length, run in groupby(self.lengths):
                end = start + length * len(list(run))
                q, k, v = (
                    x[start:end].unflatten(0, (-1, length)).transpose(1, 2)
                    for x in (query, key, value)
                )
                output = scaled_dot_product_attention(
                    q, k, v, is_causal=True, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
                )
                outputs.append(output.transpose(1, 2).flatten(0, 1))
                start = end
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


@dataclass(frozen=True)
class DecodeAttention:
    page_table: Tensor
    seq_lens: Tensor

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, caches: tuple[Tensor, Tensor], scale: float
    ) -> Tensor:
        return paged_decode_attention(query, *caches, self.page_table, self.seq_lens, scale)

"""How a prefill's tokens attend to the cache, which already holds their own keys and values."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from sgl_prebuilt.ops import paged_prefill_attention

#: (query, key cache, value cache, scale) -> output, both `[tokens, heads, head_dim]`.
Attention = Callable[[Tensor, Tensor, Tensor, float], Tensor]

# Not cuDNN, which compiles a kernel for each new length.
_PREBUILT_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class PrefillAttention(ABC):
    """A prefill backend. The engine makes one for each step, and calls it in every layer.

    It is always called eagerly, and without a graph's padding. Set `suits_capture` to False if it
    takes a slower path under capture, and `host_us` to the host time of one call. `spans` has the
    range of each sequence's new positions, on the host. For example:

        class Mine(PrefillAttention):
            def __call__(self, query, keys, values, scale):
                table = self.page_table, self.seq_lens, self.query_starts
                return paged_prefill_attention(query, keys, values, *table, scale)
    """

    #: False for a backend that does worse in a piecewise graph; prefill then defaults to eager.
    suits_capture: ClassVar[bool] = True
    #: Microseconds of host time for one call. The higher, the longer a prefill can use graphs.
    host_us: ClassVar[float] = 20

    #: int32 `[sequences, pages]`, `[sequences]` and `[sequences + 1]`, as for the op.
    page_table: Tensor
    seq_lens: Tensor
    query_starts: Tensor
    #: The positions at which each sequence's new tokens start and end.
    spans: list[tuple[int, int]]

    @abstractmethod
    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Causal attention, `[tokens, heads, head_dim]`. The caches hold the new tokens too."""


class TritonPrefill(PrefillAttention):
    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        return paged_prefill_attention(
            query, keys, values, self.page_table, self.seq_lens, self.query_starts, scale
        )


class SdpaPrefill(PrefillAttention):
    """Gathers each sequence's pages. Adjacent sequences with the same span share one call."""

    host_us = 200

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        group, page_size = query.shape[1] // keys.shape[2], keys.shape[1]
        outputs, row, sequence = [], 0, 0
        for (start, end), run in groupby(self.spans):
            count = len(list(run))
            pages = self.page_table[sequence : sequence + count, : -(-end // page_size)]
            q = query[row : row + count * (end - start)].unflatten(0, (count, -1))
            k, v = (cache[pages].flatten(1, 2)[:, :end] for cache in (keys, values))
            mask = q.new_ones((end - start, end), dtype=torch.bool).tril(start) if start else None
            if q.is_cuda and (start or q.dtype == torch.float32):
                # The memory-efficient kernel, which these cases need, does not support GQA.
                k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
            with sdpa_kernel(_PREBUILT_KERNELS):
                output = scaled_dot_product_attention(
                    *(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask),
                    is_causal=not start,
                    scale=scale,
                    enable_gqa=q.shape[2] != k.shape[2],
                )
            outputs.append(output.transpose(1, 2).flatten(0, 1))
            row, sequence = row + count * (end - start), sequence + count
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


PREFILL_BACKENDS: dict[str, type[PrefillAttention]] = {"triton": TritonPrefill, "sdpa": SdpaPrefill}


def register_attention_backend(name: str, backend: type[PrefillAttention]) -> None:
    """Makes a subclass of PrefillAttention available as `Engine(attention_backend=name)`."""
    if not (isinstance(backend, type) and issubclass(backend, PrefillAttention)):
        raise TypeError(f"a backend must be a subclass of PrefillAttention, got {backend!r}")
    if inspect.isabstract(backend):
        raise TypeError(f"{backend.__name__} must define __call__")
    if not isinstance(name, str) or name in ("", "auto", "triton", "sdpa"):
        raise ValueError(f"{name!r} cannot name a backend of your own; choose another name")
    PREFILL_BACKENDS[name] = backend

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
from torch.nn.functional import pad, scaled_dot_product_attention

from sgl_prebuilt.inference.checkpoint.config import ModelConfig
from sgl_prebuilt.ops import paged_prefill_attention
from sgl_prebuilt.ops.common.fp8_scales import FP8

#: (query, key cache, value cache, scale) -> output, both `[tokens, heads, head_dim]`. A layer
#: that has a `window` or `sinks`, or an FP8 cache's `k_scale` and `v_scale`, adds them as keywords.
Attention = Callable[..., Tensor]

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

    To run a model with a sliding window or sinks, `__call__` must also name the keyword `window` or
    `sinks`, with a default of None. They mean what they do for the op, and are given only in the
    layers that have them. To run with an FP8 cache, it must name `k_scale` and `v_scale`, with a
    default of 1.0. They are given only with such a cache, whose keys and values they multiply.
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
    def __call__(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        *,
        window: int | None = None,
        sinks: Tensor | None = None,
        k_scale: float = 1.0,
        v_scale: float = 1.0,
    ) -> Tensor:
        table = self.page_table, self.seq_lens, self.query_starts
        return paged_prefill_attention(
            query,
            keys,
            values,
            *table,
            scale,
            window=window,
            sinks=sinks,
            k_scale=k_scale,
            v_scale=v_scale,
        )


class SdpaPrefill(PrefillAttention):
    """Gathers each sequence's pages. Adjacent sequences with the same span share one call."""

    host_us = 200

    def __call__(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        *,
        window: int | None = None,
        sinks: Tensor | None = None,
        k_scale: float = 1.0,
        v_scale: float = 1.0,
    ) -> Tensor:
        page_size = keys.shape[1]
        outputs, row, sequence = [], 0, 0
        for (start, end), run in groupby(self.spans):
            count = len(list(run))
            first_page = max(start + 1 - window, 0) // page_size if window else 0
            pages = self.page_table[sequence : sequence + count, first_page : -(-end // page_size)]
            seen = end - first_page * page_size
            q = query[row : row + count * (end - start)].unflatten(0, (count, -1))
            k = _gather(keys, pages, seen, k_scale, query.dtype)
            v = _gather(values, pages, seen, v_scale, query.dtype)
            if sinks is None:
                output = _sdpa(q, k, v, _visible_keys(q, k, window), scale)
            else:
                output = _sdpa_with_sinks(q, k, v, window, sinks, scale)
            outputs.append(output.flatten(0, 1))
            row, sequence = row + count * (end - start), sequence + count
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _gather(cache: Tensor, pages: Tensor, tokens: int, scale: float, dtype: torch.dtype) -> Tensor:
    """The first `tokens` on each row of `pages`, as `[sequences, tokens, heads, head_dim]`."""
    if cache.dtype is not FP8:
        return cache[pages].flatten(1, 2)[:, :tokens]
    # As bytes, since not every torch can index FP8.
    codes = cache.view(torch.uint8)[pages].flatten(1, 2)[:, :tokens]
    return codes.view(FP8).to(dtype).mul_(scale)


def _visible_keys(q: Tensor, k: Tensor, window: int | None) -> Tensor | None:
    """The queries are the last of the keys' tokens. None stands for the plain causal mask."""
    queries, keys = q.shape[1], k.shape[1]
    if window is not None and window < keys:
        causal = q.new_ones((queries, keys), dtype=torch.bool).tril(keys - queries)
        return causal.triu(keys - queries + 1 - window)
    if queries < keys:
        return q.new_ones((queries, keys), dtype=torch.bool).tril(keys - queries)
    return None


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """The three inputs and the result are `[sequences, tokens, heads, head_dim]`."""
    if q.is_cuda and (mask is not None or q.dtype == torch.float32):
        # The memory-efficient kernel, which these cases need, does not support GQA.
        group = q.shape[2] // k.shape[2]
        k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
    with sdpa_kernel(_PREBUILT_KERNELS):
        output = scaled_dot_product_attention(
            *(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask),
            is_causal=mask is None,
            scale=scale,
            enable_gqa=q.shape[2] != k.shape[2],
        )
    return output.transpose(1, 2)


def _sdpa_with_sinks(
    q: Tensor, k: Tensor, v: Tensor, window: int | None, sinks: Tensor, scale: float
) -> Tensor:
    """A sink becomes one more key, whose value is zero. Its score comes from columns added to the
    heads, since a mask that held it would need a copy for each head."""
    head_dim, mask = q.shape[3], _visible_keys(q, k, window)
    if mask is None:
        mask = q.new_ones((q.shape[1], k.shape[1]), dtype=torch.bool).tril()
    q = pad(q, (0, 8))  # the kernels need a multiple of 8
    k, v = (pad(part, (0, 8, 0, 0, 0, 1)) for part in (k, v))
    # The second column has what 16 bits round off the first.
    q[..., head_dim] = unscaled = sinks / scale
    q[..., head_dim + 1] = unscaled - q[..., head_dim]
    k[:, -1, :, head_dim:].fill_(1)
    return _sdpa(q, k, v, pad(mask, (0, 1), value=True), scale)[..., :head_dim]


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


def check_backend(name: str, config: ModelConfig, cache_dtype: torch.dtype) -> None:
    """A backend must name each keyword that the model needs, since `**options` may drop it."""
    needs = {"window": any(config.windows), "sinks": config.sinks}
    needs |= dict.fromkeys(("k_scale", "v_scale"), cache_dtype is FP8)
    backend = PREFILL_BACKENDS[name]
    named = inspect.signature(backend.__call__).parameters
    if lacking := [keyword for keyword, needed in needs.items() if needed and keyword not in named]:
        what = "this model with an FP8 KV cache" if cache_dtype is FP8 else "this model"
        raise ValueError(
            f"the attention backend {name} cannot run {what}: {backend.__name__}.__call__ has "
            f"no parameter {' or '.join(lacking)}; add that, or use triton or sdpa"
        )

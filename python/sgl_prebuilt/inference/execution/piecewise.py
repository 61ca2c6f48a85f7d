"""Piecewise prefill: a CUDA graph for each bucket of token counts, with attention run eagerly.

A bucket is captured at its second use. Longer steps run eagerly: for Llama-3.2-1B, those of over
256 tokens with `triton` attention, and over 1,152 with `sdpa`.
"""

from functools import partial
from typing import Any

from torch import Tensor

from sgl_prebuilt.graphs.breakable import BreakableGraph
from sgl_prebuilt.graphs.capture import eager_break
from sgl_prebuilt.inference.checkpoint.config import ModelConfig
from sgl_prebuilt.inference.execution.step_inputs import bucket
from sgl_prebuilt.inference.model.attention import Attention
from sgl_prebuilt.inference.model.batch import PrefillBatch
from sgl_prebuilt.inference.model.decoder import KvCache, Model

# A graph helps only while the host takes longer to launch a layer than the GPU takes to run it.
# With more tokens than that, its padding and breaks only add time. These figures give the limit,
# and were measured on an H100 with a fast host.
_HOST_LEAD_US = 35
_MULTIPLY_ADDS_PER_US = 3e8
MAX_GRAPH_TOKENS = 2048
_STEP = 64
_MAX_BYTES = 2 * 2**30


def token_bucket(tokens: int) -> int:
    return bucket(tokens, _STEP)


class _StepAttention:
    """Called at each graph break. It forwards to the current step's attention."""

    attention: Attention
    tokens: int

    def __call__(self, query: Tensor, *others: Any, **options: Any) -> Tensor:
        out = query.new_zeros(query.shape)  # equal padding rows are routed to the same few experts
        self._attend(out, query, *others, **options)
        return out

    @eager_break
    def _attend(self, out: Tensor, query: Tensor, *others: Any, **options: Any) -> None:
        out[: self.tokens] = self.attention(query[: self.tokens], *others, **options)


class PiecewiseLayers:
    def __init__(self, model: Model, kv_cache: KvCache, attention_host_us: float) -> None:
        self._attention = _StepAttention()
        self.max_tokens = _most_tokens(model.config, attention_host_us)
        self.graphs = BreakableGraph(
            partial(_run_layers, model, kv_cache, self._attention),
            max_graphs=len(set(map(token_bucket, range(1, self.max_tokens + 1)))),
            max_bytes=_MAX_BYTES,
            read_only=True,
        )

    def __call__(self, x: Tensor, batch: PrefillBatch, tokens: int) -> Tensor:
        """The rows past `tokens` are padding."""
        self._attention.attention, self._attention.tokens = batch.attention, tokens
        return self.graphs(x, batch.positions, batch.slots)


def _run_layers(
    model: Model,
    kv_cache: KvCache,
    attention: Attention,
    x: Tensor,
    positions: Tensor,
    slots: Tensor,
) -> Tensor:
    return model.run_layers(x.clone(), PrefillBatch(positions, slots, attention), kv_cache)


def _most_tokens(config: ModelConfig, attention_host_us: float) -> int:
    mlp = config.moe.top_k * config.moe.intermediate if config.moe else config.intermediate
    per_token = config.attention_weights + 3 * config.hidden * mlp
    tokens = int((_HOST_LEAD_US + attention_host_us) * _MULTIPLY_ADDS_PER_US / per_token)
    return min(max(tokens - tokens % _STEP, _STEP), MAX_GRAPH_TOKENS)

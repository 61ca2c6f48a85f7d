"""The decoder that all the supported families share, written once for prefill and decode."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sgl_prebuilt import ops
from sgl_prebuilt.inference.checkpoint.config import ModelConfig, MoeConfig
from sgl_prebuilt.inference.checkpoint.experts import expect_experts
from sgl_prebuilt.inference.checkpoint.kv_scales import KvScales
from sgl_prebuilt.inference.checkpoint.matrix import Matrix
from sgl_prebuilt.inference.checkpoint.weights import Weights
from sgl_prebuilt.inference.model.batch import Batch, Heads
from sgl_prebuilt.inference.model.linear import Linear
from sgl_prebuilt.ops.norm.norm_step import norm_between_products

#: Each layer's keys and values.
KvCache = list[tuple[Tensor, Tensor]]


class Norm:
    """An RMSNorm. The product after it includes it, unless it is Gemma's: that scales by
    `1 + weight`, a sum that must not be rounded to 16 bits."""

    def __init__(self, config: ModelConfig, weights: Weights, name: str, width: int) -> None:
        self.weight, self.eps = weights.tensor(f"{name}.weight", width), config.eps
        self.offset = float(config.gemma_norms)
        #: The weight to give to the next product.
        self.fused = None if config.gemma_norms else self.weight

    def __call__(self, x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        norm_between_products(x, self.weight, self.offset, self.eps, out, adds=False)
        return out

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        norm_between_products(x, self.weight, self.offset, self.eps, residual, adds=True)

    def unless_fused(self, x: Tensor) -> Tensor:
        return self(x) if self.fused is None else x


class SelfAttention:
    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        layer: str,
        window: int | None,
        kv_scales: KvScales,
    ) -> None:
        self.head_dim, name = config.head_dim, f"{layer}.self_attn"
        q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
        parts = {f"{name}.q_proj": q, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        qkv = weights.projection(parts, config.hidden, config.qkv_bias)
        self.norm = Norm(config, weights, f"{layer}.input_layernorm", config.hidden)
        self.qkv = Linear(*qkv, norm=self.norm.fused, eps=config.eps)
        self.output = Linear(
            *weights.projection({f"{name}.o_proj": config.hidden}, q, config.output_bias),
            scale=config.multipliers.residual,
        )
        norms: tuple[Tensor | None, Tensor | None] = None, None
        if config.qk_norm:
            q_norm, k_norm = (
                weights.tensor(f"{name}.{p}_norm.weight", self.head_dim) for p in "qk"
            )
            norms = q_norm, k_norm
        options: dict[str, Any] = {"window": window} if window else {}
        if config.sinks:
            options["sinks"] = weights.tensor(f"{name}.sinks", config.heads, dtype=torch.float32)
        scale = config.multipliers.attention
        self.heads = Heads(
            config.heads, norms, self.norm.offset, config.eps, scale, options | kv_scales, kv_scales
        )

    def __call__(
        self, x: Tensor, batch: Batch, caches: tuple[Tensor, Tensor], cos_sin: Tensor
    ) -> Tensor:
        """The input of `self.output`."""
        qkv = self.qkv(self.norm.unless_fused(x)).view(len(x), -1, self.head_dim)
        return batch.attend(qkv, cos_sin, caches, self.heads).flatten(1)


class Mlp:
    def __init__(self, config: ModelConfig, weights: Weights, layer: str, norm: Norm) -> None:
        name, width = f"{layer}.mlp", config.intermediate
        halves = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        self.gate_up = Linear(
            *weights.projection(halves, config.hidden, config.mlp_bias),
            norm=norm.fused,
            eps=config.eps,
            activation=config.activation,
        )
        self.down = Linear(
            *weights.projection({f"{name}.down_proj": config.hidden}, width, config.mlp_bias),
            scale=config.multipliers.residual,
        )

    def add_to(self, x: Tensor) -> None:
        self.down.add_after(self.gate_up, x)


class Experts:
    def __init__(
        self, config: ModelConfig, moe: MoeConfig, weights: Weights, layer: str, norm: Norm
    ) -> None:
        self.config, self.moe, self.norm = config, moe, norm
        experts = expect_experts(weights, config, moe, layer)
        self.router, self.router_bias = experts.router, experts.router_bias
        self.gate_up, self.down = experts.gate_up, experts.down
        self.biases = experts.gate_up_bias, experts.down_bias

    def add_to(self, x: Tensor) -> None:
        normed, moe = self.norm(x), self.moe
        weights = x.new_empty((len(x), moe.top_k), dtype=torch.float32)
        ids = torch.empty_like(weights, dtype=torch.int32)
        scores = self._scores(normed)
        ops.topk_softmax(weights, ids, scores, moe.renormalize, correction_bias=self.router_bias)
        w1, w2 = self.gate_up, self.down
        adding: dict[str, Any] = {
            "residual": x,
            "scale": self.config.multipliers.residual,
            "out": x,
        }
        if w1.packed and w2.packed:
            (w1_bias, w2_bias), swiglu = self.biases, self.moe.swiglu
            operands = normed, *w1.packed, *w2.packed, weights, ids, w1_bias, w2_bias, *swiglu
            ops.fused_moe_4bit(*operands, **adding)
        else:
            ops.fused_moe(
                *(normed, w1.values, w2.values, weights, ids),
                w1_scale=w1.scales,
                w2_scale=w2.scales,
                fp8_inputs=w1.quantises_inputs,
                **adding,
            )

    def _scores(self, x: Tensor) -> Tensor:
        # In fp32: in 16 bits, close scores tie or swap, and the token gets another expert.
        if x.is_cuda and x.dtype != torch.float32:
            return torch.mm(x, self.router.T, out_dtype=torch.float32)
        return functional.linear(x.float(), self.router.float())


class Layer:
    """Adds attention's output to the hidden states, and then the MLP's."""

    def __init__(
        self, config: ModelConfig, weights: Weights, index: int, kv_scales: KvScales
    ) -> None:
        name = f"layers.{index}"
        self.attention = SelfAttention(config, weights, name, config.windows[index], kv_scales)
        norm = Norm(config, weights, f"{name}.post_attention_layernorm", config.hidden)
        self.mlp = (
            Experts(config, config.moe, weights, name, norm)
            if config.moe and index in config.moe.layers
            else Mlp(config, weights, name, norm)
        )

    def finish(self, x: Tensor, attended: Tensor) -> None:
        self.attention.output.add_to(x, attended)
        self.mlp.add_to(x)


class PostNormLayer:
    """As Layer, but each of the two outputs is normalised before it is added."""

    def __init__(
        self, config: ModelConfig, weights: Weights, index: int, kv_scales: KvScales
    ) -> None:
        name = f"layers.{index}"
        self.attention = SelfAttention(config, weights, name, config.windows[index], kv_scales)
        self.after_attention, self.before_mlp, self.after_mlp = (
            Norm(config, weights, f"{name}.{place}_layernorm", config.hidden)
            for place in ("post_attention", "pre_feedforward", "post_feedforward")
        )
        self.mlp = Mlp(config, weights, name, self.before_mlp)

    def finish(self, x: Tensor, attended: Tensor) -> None:
        self.after_attention.add_to(x, self.attention.output(attended))
        self.after_mlp.add_to(x, self.mlp.down(self.mlp.gate_up(self.before_mlp(x))))


class Model:
    """With no folder, the weights are random. An FP8 cache needs each layer's `kv_scales`."""

    #: Between its attention calls nothing synchronises, and no row depends on another.
    supports_piecewise_prefill = True

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        folder: Path | None,
        context_length: int,
        kv_scales: list[KvScales] | None = None,
    ) -> None:
        self.config = config
        self.embedding = weights.tensor("embed_tokens.weight", config.vocabulary, config.hidden)
        kind = PostNormLayer if config.gemma_norms else Layer
        self.layers = [
            kind(config, weights, i, kv_scales[i] if kv_scales else {})
            for i in range(config.layers)
        ]
        self.norm = Norm(config, weights, "norm", config.hidden)
        head = (
            weights.load(folder, tied=config.tied, has_vision=config.has_vision)
            if folder
            else weights.randomise(tied=config.tied)
        )
        scale = 1 / config.multipliers.logits_divisor
        self._head = Linear(Matrix(head), norm=self.norm.fused, eps=config.eps, scale=scale)
        tables = {r: r.cos_sin_cache(context_length, head.device) for r in set(config.ropes)}
        self.cos_sin = [tables[rope] for rope in config.ropes]
        self._embedding_scale = config.multipliers.embedding
        if config.family == "gemma3_text":  # it was trained with the scale rounded to the dtype
            self._embedding_scale = torch.tensor(self._embedding_scale, dtype=head.dtype).item()

    def embed(self, tokens: Tensor) -> Tensor:
        x = functional.embedding(tokens, self.embedding)
        return x if self._embedding_scale == 1 else x.mul_(self._embedding_scale)

    def head(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """The logits."""
        return self._head(self.norm.unless_fused(x), out)

    def run_layers(
        self, x: Tensor, batch: Batch, kv_cache: KvCache, wanted: Tensor | None = None
    ) -> Tensor:
        """Updates the hidden states `x` in place. With `wanted`, only those rows are finished."""
        for layer, caches, cos_sin in zip(self.layers, kv_cache, self.cos_sin, strict=True):
            attended = layer.attention(x, batch, caches, cos_sin)
            if wanted is not None and layer is self.layers[-1]:
                x, attended = x.index_select(0, wanted), attended.index_select(0, wanted)
            layer.finish(x, attended)
        return x

"""The decoder that all the supported families share, written once for prefill and decode."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from sgl_prebuilt import ops
from sgl_prebuilt.inference.checkpoint.config import ModelConfig, MoeConfig
from sgl_prebuilt.inference.checkpoint.experts import expect_experts
from sgl_prebuilt.inference.checkpoint.matrix import Matrix
from sgl_prebuilt.inference.checkpoint.weights import Weights
from sgl_prebuilt.inference.model.batch import Batch, Heads
from sgl_prebuilt.inference.model.linear import Linear

#: Each layer's keys and values.
KvCache = list[tuple[Tensor, Tensor]]


class SelfAttention:
    def __init__(self, config: ModelConfig, weights: Weights, layer: str) -> None:
        self.head_dim, name = config.head_dim, f"{layer}.self_attn"
        q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
        parts = {f"{name}.q_proj": q, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        self.qkv = Linear(
            *weights.projection(parts, config.hidden, config.qkv_bias),
            norm=weights.tensor(f"{layer}.input_layernorm.weight", config.hidden),
            eps=config.eps,
        )
        self.output = Linear(
            *weights.projection({f"{name}.o_proj": config.hidden}, q, config.output_bias),
            scale=config.multipliers.residual,
        )
        q_norm, k_norm = (
            weights.tensor(f"{name}.{part}_norm.weight", config.head_dim)
            if config.qk_norm
            else None
            for part in "qk"
        )
        self.heads = Heads(config.heads, (q_norm, k_norm), config.eps, config.multipliers.attention)

    def __call__(
        self, x: Tensor, batch: Batch, caches: tuple[Tensor, Tensor], cos_sin: Tensor
    ) -> Tensor:
        """The input of `self.output`."""
        qkv = self.qkv(x).view(len(x), -1, self.head_dim)
        return batch.attend(qkv, cos_sin, caches, self.heads).flatten(1)


class Mlp:
    def __init__(self, config: ModelConfig, weights: Weights, layer: str, norm: Tensor) -> None:
        name, width = f"{layer}.mlp", config.intermediate
        halves = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        self.gate_up = Linear(
            *weights.projection(halves, config.hidden, config.mlp_bias),
            norm=norm,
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
        self, config: ModelConfig, moe: MoeConfig, weights: Weights, layer: str, norm: Tensor
    ) -> None:
        self.config, self.moe, self.norm = config, moe, norm
        experts = expect_experts(weights, config, moe, layer)
        self.router, self.gate_up, self.down = experts.router, experts.gate_up, experts.down

    def add_to(self, x: Tensor) -> None:
        normed = ops.rmsnorm(x, self.norm, self.config.eps)
        weights = x.new_empty((len(x), self.moe.top_k), dtype=torch.float32)
        ids = torch.empty_like(weights, dtype=torch.int32)
        ops.topk_softmax(weights, ids, self._scores(normed), self.moe.renormalize)
        w1, w2 = self.gate_up, self.down
        mixed = ops.fused_moe(
            normed,
            w1.values,
            w2.values,
            weights,
            ids,
            w1_scale=w1.scales,
            w2_scale=w2.scales,
            fp8_inputs=w1.quantises_inputs,
        )
        x.add_(mixed, alpha=self.config.multipliers.residual)

    def _scores(self, x: Tensor) -> Tensor:
        # In fp32: in 16 bits, close scores tie or swap, and the token gets another expert.
        if x.is_cuda and x.dtype != torch.float32:
            return torch.mm(x, self.router.T, out_dtype=torch.float32)
        return functional.linear(x.float(), self.router.float())


class Layer:
    def __init__(self, config: ModelConfig, weights: Weights, index: int) -> None:
        name = f"layers.{index}"
        self.attention = SelfAttention(config, weights, name)
        norm = weights.tensor(f"{name}.post_attention_layernorm.weight", config.hidden)
        self.mlp = (
            Experts(config, config.moe, weights, name, norm)
            if config.moe and index in config.moe.layers
            else Mlp(config, weights, name, norm)
        )


class Model:
    """With no folder, the weights are random."""

    #: Between its attention calls nothing synchronises, and no row depends on another.
    supports_piecewise_prefill = True

    def __init__(
        self, config: ModelConfig, weights: Weights, folder: Path | None, context_length: int
    ) -> None:
        self.config = config
        self.embedding = weights.tensor("embed_tokens.weight", config.vocabulary, config.hidden)
        self.layers = [Layer(config, weights, i) for i in range(config.layers)]
        norm = weights.tensor("norm.weight", config.hidden)
        head = (
            weights.load(folder, tied=config.tied, has_vision=config.image_token is not None)
            if folder
            else weights.randomise(tied=config.tied)
        )
        self.head = Linear(
            Matrix(head), norm=norm, eps=config.eps, scale=1 / config.multipliers.logits_divisor
        )
        self.cos_sin = config.rope.cos_sin_cache(context_length, head.device)

    def embed(self, tokens: Tensor) -> Tensor:
        x = functional.embedding(tokens, self.embedding)
        scale = self.config.multipliers.embedding
        return x if scale == 1 else x.mul_(scale)

    def run_layers(
        self, x: Tensor, batch: Batch, kv_cache: KvCache, wanted: Tensor | None = None
    ) -> Tensor:
        """Updates the hidden states `x` in place. With `wanted`, only those rows are finished."""
        for layer, caches in zip(self.layers, kv_cache, strict=True):
            attended = layer.attention(x, batch, caches, self.cos_sin)
            if wanted is not None and layer is self.layers[-1]:
                x, attended = x.index_select(0, wanted), attended.index_select(0, wanted)
            layer.attention.output.add_to(x, attended)
            layer.mlp.add_to(x)
        return x

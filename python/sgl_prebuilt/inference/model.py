"""The decoder that all the supported families share, written once for prefill and decode."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sgl_prebuilt import ops
from sgl_prebuilt.inference.attention import Attention
from sgl_prebuilt.inference.config import ModelConfig, MoeConfig
from sgl_prebuilt.inference.weights import Weights, expect_experts

_ACTIVATIONS = {
    "silu": ops.silu_and_mul,
    "gelu": ops.gelu_and_mul,
    "gelu_tanh": ops.gelu_tanh_and_mul,
}


class Batch(NamedTuple):
    """The tokens of one step, from all its sequences, end to end."""

    tokens: Tensor
    positions: Tensor
    #: Where each token's key and value go in the cache; -1 for nowhere.
    slots: Tensor
    attention: Attention
    #: The tokens whose logits are wanted; None for all.
    outputs: Tensor | None = None


class Linear:
    """One or more of the checkpoint's projections of the same input."""

    def __init__(self, weights: Weights, outputs: dict[str, int], inputs: int, bias: bool) -> None:
        self.weight = weights.stacked({f"{name}.weight": n for name, n in outputs.items()}, inputs)
        self.bias = (
            weights.stacked({f"{name}.bias": n for name, n in outputs.items()}) if bias else None
        )

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class SelfAttention:
    def __init__(self, config: ModelConfig, weights: Weights, name: str) -> None:
        self.config = config
        self.head_counts = [config.heads, config.kv_heads, config.kv_heads]
        q, k, v = (count * config.head_dim for count in self.head_counts)
        projections = {f"{name}.q_proj": q, f"{name}.k_proj": k, f"{name}.v_proj": v}
        self.qkv = Linear(weights, projections, config.hidden, config.qkv_bias)
        self.output = Linear(weights, {f"{name}.o_proj": config.hidden}, q, config.output_bias)
        if config.qk_norm:
            self.q_norm = weights.tensor(f"{name}.q_norm.weight", config.head_dim)
            self.k_norm = weights.tensor(f"{name}.k_norm.weight", config.head_dim)

    def __call__(
        self, x: Tensor, batch: Batch, caches: tuple[Tensor, Tensor], cos_sin: Tensor
    ) -> Tensor:
        config = self.config
        heads = self.qkv(x).view(len(x), -1, config.head_dim)
        q, k, v = heads.split_with_sizes(self.head_counts, dim=1)
        if config.qk_norm:
            ops.rmsnorm(q, self.q_norm, config.eps, out=q)
            ops.rmsnorm(k, self.k_norm, config.eps, out=k)
        ops.rotary_embedding(batch.positions, q, k, config.head_dim, cos_sin)
        ops.store_kv(k, v, *caches, batch.slots)
        return self.output(
            batch.attention(q, k, v, caches, config.multipliers.attention).flatten(1)
        )


class Mlp:
    def __init__(self, config: ModelConfig, weights: Weights, name: str) -> None:
        width, bias = config.intermediate, config.mlp_bias
        halves = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        self.gate_up = Linear(weights, halves, config.hidden, bias)
        self.down = Linear(weights, {f"{name}.down_proj": config.hidden}, width, bias)
        self.activation = _ACTIVATIONS[config.activation]

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.gate_up(x)))


class Experts:
    def __init__(self, config: ModelConfig, moe: MoeConfig, weights: Weights, layer: str) -> None:
        self.moe = moe
        self.router = weights.empty(moe.experts, config.hidden)
        self.gate_up = weights.empty(moe.experts, 2 * moe.intermediate, config.hidden)
        self.down = weights.empty(moe.experts, config.hidden, moe.intermediate)
        expect_experts(weights, config.family, layer, self.router, self.gate_up, self.down)

    def __call__(self, x: Tensor) -> Tensor:
        weights = x.new_empty((len(x), self.moe.top_k), dtype=torch.float32)
        ids = torch.empty_like(weights, dtype=torch.int32)
        ops.topk_softmax(weights, ids, self._scores(x), self.moe.renormalize)
        return ops.fused_moe(x, self.gate_up, self.down, weights, ids)

    def _scores(self, x: Tensor) -> Tensor:
        # In fp32: rounded to a half, close scores tie or swap, and the token gets another expert.
        if x.is_cuda and x.dtype != torch.float32:
            return torch.mm(x, self.router.T, out_dtype=torch.float32)
        return functional.linear(x.float(), self.router.float())


class Layer:
    def __init__(self, config: ModelConfig, weights: Weights, index: int) -> None:
        name = f"layers.{index}"
        self.attention_norm = weights.tensor(f"{name}.input_layernorm.weight", config.hidden)
        self.attention = SelfAttention(config, weights, f"{name}.self_attn")
        self.mlp_norm = weights.tensor(f"{name}.post_attention_layernorm.weight", config.hidden)
        self.mlp = (
            Experts(config, config.moe, weights, name)
            if config.moe and index in config.moe.layers
            else Mlp(config, weights, f"{name}.mlp")
        )


class Model:
    def __init__(
        self,
        config: ModelConfig,
        folder: Path,
        dtype: torch.dtype,
        device: torch.device,
        context_length: int,
    ) -> None:
        self.config = config
        weights = Weights(dtype, device)
        self.embedding = weights.tensor("embed_tokens.weight", config.vocabulary, config.hidden)
        self.layers = [Layer(config, weights, i) for i in range(config.layers)]
        self.final_norm = weights.tensor("norm.weight", config.hidden)
        self.head = weights.load(folder, tied=config.tied)
        self.cos_sin = config.rope.cos_sin_cache(context_length, device)

    def __call__(self, batch: Batch, kv_cache: list[tuple[Tensor, Tensor]]) -> Tensor:
        """Logits. Each norm also adds the previous block's output to the residual stream."""
        eps, multipliers = self.config.eps, self.config.multipliers
        x = _scaled(functional.embedding(batch.tokens, self.embedding), multipliers.embedding)
        residual = torch.zeros_like(x)
        for layer, caches in zip(self.layers, kv_cache, strict=True):
            ops.fused_add_rmsnorm(x, residual, layer.attention_norm, eps)
            x = _scaled(layer.attention(x, batch, caches, self.cos_sin), multipliers.residual)
            ops.fused_add_rmsnorm(x, residual, layer.mlp_norm, eps)
            x = _scaled(layer.mlp(x), multipliers.residual)
        if batch.outputs is not None:
            x, residual = x.index_select(0, batch.outputs), residual.index_select(0, batch.outputs)
        ops.fused_add_rmsnorm(x, residual, self.final_norm, eps)
        return _scaled(functional.linear(x, self.head), 1 / multipliers.logits_divisor)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x.mul_(factor)

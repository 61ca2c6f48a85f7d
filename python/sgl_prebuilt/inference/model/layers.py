"""The decoder layers that all the supported families share, for prefill and decode alike."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from sgl_prebuilt import ops
from sgl_prebuilt.inference.checkpoint.config import ModelConfig, MoeConfig
from sgl_prebuilt.inference.checkpoint.experts import ExpertWeights
from sgl_prebuilt.inference.checkpoint.kv_scales import KvScales
from sgl_prebuilt.inference.checkpoint.matrix import Matrix
from sgl_prebuilt.inference.model.batch import Batch, Heads
from sgl_prebuilt.inference.model.linear import Linear
from sgl_prebuilt.ops.norm.norm_step import norm_between_products


class LayerWeights(Protocol):
    """Gives a layer its tensors by transformers' names: from a checkpoint, or from SGLang."""

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor: ...

    def projection(
        self, outputs: dict[str, int], inputs: int, bias: bool
    ) -> tuple[Matrix, Tensor | None]: ...

    def experts(self, config: ModelConfig, moe: MoeConfig, layer: str) -> ExpertWeights: ...


class Norm:
    """An RMSNorm. The product after it includes it, unless it is Gemma's: that scales by
    `1 + weight`, a sum that must not be rounded to 16 bits."""

    def __init__(self, config: ModelConfig, weights: LayerWeights, name: str, width: int) -> None:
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
        weights: LayerWeights,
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
    def __init__(self, config: ModelConfig, weights: LayerWeights, layer: str, norm: Norm) -> None:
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
        self, config: ModelConfig, moe: MoeConfig, weights: LayerWeights, layer: str, norm: Norm
    ) -> None:
        self.config, self.moe, self.norm = config, moe, norm
        experts = weights.experts(config, moe, layer)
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
        self, config: ModelConfig, weights: LayerWeights, index: int, kv_scales: KvScales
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
        self, config: ModelConfig, weights: LayerWeights, index: int, kv_scales: KvScales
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


def make_layers(
    config: ModelConfig, weights: LayerWeights, kv_scales: list[KvScales] | None = None
) -> list[Layer | PostNormLayer]:
    kind = PostNormLayer if config.gemma_norms else Layer
    return [
        kind(config, weights, i, kv_scales[i] if kv_scales else {}) for i in range(config.layers)
    ]

"""The whole decoder: the embedding, the layers and the head."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from sgl_prebuilt.inference.checkpoint.config import ModelConfig
from sgl_prebuilt.inference.checkpoint.kv_scales import KvScales
from sgl_prebuilt.inference.checkpoint.matrix import Matrix
from sgl_prebuilt.inference.checkpoint.weights import Weights
from sgl_prebuilt.inference.model.batch import Batch
from sgl_prebuilt.inference.model.layers import Norm, make_layers
from sgl_prebuilt.inference.model.linear import Linear

#: Each layer's keys and values.
KvCache = list[tuple[Tensor, Tensor]]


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
        self.layers = make_layers(config, weights, kv_scales)
        self.norm = Norm(config, weights, "norm", config.hidden)
        head = (
            weights.load(folder, tied=config.tied, has_vision=config.has_vision)
            if folder
            else weights.randomise(tied=config.tied)
        )
        scale = 1 / config.multipliers.logits_divisor
        self._head = Linear(Matrix(head), norm=self.norm.fused, eps=config.eps, scale=scale)
        self.cos_sin = config.cos_sin_caches(context_length, head.device)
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

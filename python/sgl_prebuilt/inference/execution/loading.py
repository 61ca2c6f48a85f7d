"""Puts a model and its KV cache on a device, or says which of them does not fit."""

from pathlib import Path

import torch

from sgl_prebuilt.inference.checkpoint.config import ModelConfig
from sgl_prebuilt.inference.checkpoint.experts import check_expert_format
from sgl_prebuilt.inference.checkpoint.four_bit_sources import FourBitSource
from sgl_prebuilt.inference.checkpoint.fp8_sources import Fp8Checkpoint, Fp8Source
from sgl_prebuilt.inference.checkpoint.int4_config import WHOLE_ROW, Int4Config
from sgl_prebuilt.inference.checkpoint.int4_sources import Int4Checkpoint, RandomInt4
from sgl_prebuilt.inference.checkpoint.kv_scales import read_kv_scales
from sgl_prebuilt.inference.checkpoint.mxfp4_sources import GROUP_SIZE, Mxfp4Source
from sgl_prebuilt.inference.checkpoint.quantization import Fp8Config, Mxfp4Config, Quantization
from sgl_prebuilt.inference.checkpoint.weights import Weights
from sgl_prebuilt.inference.memory import allocating, cache_budget, total_memory
from sgl_prebuilt.inference.model.decoder import KvCache, Model
from sgl_prebuilt.inference.scheduling.kv_cache import allocate_cache, bytes_per_token
from sgl_prebuilt.ops.common.fp8_scales import FP8


class Loader:
    def __init__(
        self,
        config: ModelConfig,
        dtype: torch.dtype,
        cache_dtype: torch.dtype,
        device: torch.device,
        engine_count: int,
        quantization: Quantization | None,
    ) -> None:
        """The device's memory is divided equally among `engine_count` models."""
        check_expert_format(config)
        self._config, self._dtype, self._device = config, dtype, device
        self._cache_dtype = cache_dtype
        self._engine_count, self._quantization = engine_count, quantization
        self._weight_bytes = weight_bytes(config, dtype, quantization)
        self._room = total_memory(device) // engine_count

    def model(self, folder: Path | None, context_length: int) -> Model:
        """With no folder, the weights are random."""
        kind = str(self._dtype).removeprefix("torch.")
        if self._quantization:
            kind = "FP8" if isinstance(self._quantization, Fp8Config) else "four bits"
        what = f"the model's weights in {kind}"
        advice = f"use {'bfloat16, or ' if self._dtype.itemsize > 2 else ''}a smaller model"
        weights = Weights(self._dtype, self._device, self._source(folder))
        with allocating(what, advice, self._device, self._weight_bytes, self._room):
            scales = read_kv_scales(folder, self._config) if self._cache_dtype is FP8 else None
            return Model(self._config, weights, folder, context_length, scales)

    def affordable_tokens(self) -> int:
        budget = cache_budget(self._device, self._engine_count, self._weight_bytes)
        return budget // bytes_per_token(self._config, self._cache_dtype)

    def cache(self, pages: int, page_size: int) -> KvCache:
        size = pages * page_size * bytes_per_token(self._config, self._cache_dtype)
        what = f"a KV cache of {pages * page_size} tokens"
        advice = "lower max_total_tokens (--max-total-tokens)"
        if self._cache_dtype is not FP8:
            advice += ", or set kv_cache_dtype (--kv-cache-dtype) to fp8_e4m3"
        with allocating(what, advice, self._device, size, self._room - self._weight_bytes):
            return allocate_cache(self._config, pages, page_size, self._cache_dtype, self._device)

    def _source(self, folder: Path | None) -> Fp8Source | FourBitSource | None:
        scheme = self._quantization
        if isinstance(scheme, Mxfp4Config):
            return Mxfp4Source(folder)
        if isinstance(scheme, Int4Config):
            return Int4Checkpoint(scheme, folder) if folder else RandomInt4(scheme)
        if scheme and folder and self._config.quantization:
            return Fp8Checkpoint(scheme, folder)
        return Fp8Source(scheme) if scheme else None


def weight_bytes(config: ModelConfig, dtype: torch.dtype, scheme: Quantization | None) -> int:
    in_layers = layer_bytes(
        config, dtype, scheme, config.matrix_weights - config.vocabulary_weights
    )
    return in_layers + config.vocabulary_weights * dtype.itemsize


def layer_bytes(
    config: ModelConfig, dtype: torch.dtype, scheme: Quantization | None, weights: float
) -> int:
    """An estimate for so many of the layers' weights, attention's among them.

    It takes all that the scheme can quantise to be quantised.
    """
    plain, each = 0, float(dtype.itemsize)
    if isinstance(scheme, Fp8Config):
        each = 1
    elif isinstance(scheme, Int4Config):
        group_size = config.hidden if scheme.group_sizes[0] == WHOLE_ROW else scheme.group_sizes[0]
        each = 0.5 + (1 if scheme.is_symmetric else 2) * dtype.itemsize / group_size
    elif isinstance(scheme, Mxfp4Config):
        plain, each = config.layers * config.attention_weights, 0.5 + dtype.itemsize / GROUP_SIZE
    return int((weights - plain) * each) + plain * dtype.itemsize

"""Puts a model and its KV cache on a device, or says which of them does not fit."""

from pathlib import Path

import torch

from sgl_prebuilt.inference.checkpoint.config import ModelConfig
from sgl_prebuilt.inference.checkpoint.fp8_sources import Fp8Checkpoint, Fp8Source
from sgl_prebuilt.inference.checkpoint.quantization import Fp8Config
from sgl_prebuilt.inference.checkpoint.weights import Weights
from sgl_prebuilt.inference.memory import allocating, cache_budget, total_memory
from sgl_prebuilt.inference.model.decoder import KvCache, Model
from sgl_prebuilt.inference.scheduling.kv_cache import allocate_cache, bytes_per_token


class Loader:
    def __init__(
        self,
        config: ModelConfig,
        dtype: torch.dtype,
        device: torch.device,
        engine_count: int,
        fp8: Fp8Config | None,
    ) -> None:
        """The device's memory is divided equally among `engine_count` models."""
        self._config, self._dtype, self._device = config, dtype, device
        self._engine_count, self._fp8 = engine_count, fp8
        in_fp8 = config.matrix_weights - config.vocabulary_weights if fp8 else 0
        self._weight_bytes = in_fp8 + (config.matrix_weights - in_fp8) * dtype.itemsize
        self._room = total_memory(device) // engine_count

    def model(self, folder: Path | None, context_length: int) -> Model:
        """With no folder, the weights are random."""
        kind = "FP8" if self._fp8 else str(self._dtype).removeprefix("torch.")
        what = f"the model's weights in {kind}"
        advice = f"use {'bfloat16, or ' if self._dtype.itemsize > 2 else ''}a smaller model"
        source = Fp8Source(self._fp8) if self._fp8 else None
        if folder and self._config.fp8:
            source = Fp8Checkpoint(self._config.fp8, folder)
        weights = Weights(self._dtype, self._device, source)
        with allocating(what, advice, self._device, self._weight_bytes, self._room):
            return Model(self._config, weights, folder, context_length)

    def affordable_tokens(self) -> int:
        budget = cache_budget(self._device, self._engine_count, self._weight_bytes)
        return budget // bytes_per_token(self._config, self._dtype)

    def cache(self, pages: int, page_size: int) -> KvCache:
        size = pages * page_size * bytes_per_token(self._config, self._dtype)
        what = f"a KV cache of {pages * page_size} tokens"
        advice = "lower max_total_tokens (--max-total-tokens)"
        with allocating(what, advice, self._device, size, self._room - self._weight_bytes):
            return allocate_cache(self._config, pages, page_size, self._dtype, self._device)

"""Puts a model and its KV cache on a device, or says which of them does not fit."""

from pathlib import Path

import torch

from sgl_prebuilt.inference.checkpoint.config import ModelConfig
from sgl_prebuilt.inference.checkpoint.weights import Weights
from sgl_prebuilt.inference.memory import allocating, cache_budget, total_memory
from sgl_prebuilt.inference.model.decoder import KvCache, Model
from sgl_prebuilt.inference.scheduling.kv_cache import allocate_cache, bytes_per_token


class Loader:
    def __init__(
        self, config: ModelConfig, dtype: torch.dtype, device: torch.device, engine_count: int
    ) -> None:
        """The device's memory is divided equally among `engine_count` models."""
        self._config, self._dtype, self._device = config, dtype, device
        self._engine_count = engine_count
        self._weight_bytes = config.matrix_weights * dtype.itemsize
        self._room = total_memory(device) // engine_count

    def model(self, folder: Path | None, context_length: int) -> Model:
        """With no folder, the weights are random."""
        what = f"the model's weights in {str(self._dtype).removeprefix('torch.')}"
        advice = f"use {'bfloat16, or ' if self._dtype.itemsize > 2 else ''}a smaller model"
        weights = Weights(self._dtype, self._device)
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

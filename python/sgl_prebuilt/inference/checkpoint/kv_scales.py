"""Reads the scales that a checkpoint has calibrated for an FP8 KV cache."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from sgl_prebuilt.errors import CheckpointError
from sgl_prebuilt.inference.checkpoint.config import ModelConfig
from sgl_prebuilt.inference.checkpoint.files import read_tensors
from sgl_prebuilt.inference.checkpoint.fp8_sources import own_name
from sgl_prebuilt.ops.attention.paged_cache import LEAST_SCALE, MOST_SCALE

#: One layer's keywords `k_scale` and `v_scale` for the ops. A cache that is not FP8 has neither.
KvScales = dict[str, Any]

#: As compressed-tensors, ModelOpt, early compressed-tensors and AutoFP8 spell them. The first wins.
_KEY_NAMES = ("k_scale", "k_proj.k_scale", "k_proj.output_scale", "kv_scale")
_VALUE_NAMES = ("v_scale", "v_proj.v_scale", "v_proj.output_scale", "kv_scale")
_SCALE = re.compile(rf"layers\.\d+\.self_attn\.({'|'.join(_KEY_NAMES + _VALUE_NAMES)})")
_ZERO_POINT = re.compile(r"layers\.\d+\.self_attn\.[kv]_zero_point")
_ADVICE = "use kv_cache_dtype auto, which needs no scales"


def is_for_the_cache(name: str, tensor: Tensor) -> bool:
    """Whether a checkpoint's tensor is a scale of the cache, or a zero point with no effect."""
    return bool(
        _SCALE.fullmatch(name) or (_ZERO_POINT.fullmatch(name) and not tensor.float().any())
    )


def read_kv_scales(folder: Path | None, config: ModelConfig) -> list[KvScales]:
    """For each layer. They are 1 where the checkpoint has none, or if there is no folder."""
    saved = read_tensors(folder, lambda name: _SCALE.fullmatch(own_name(name))) if folder else ()
    found = {own_name(name): _number(f"{folder}: {name}", tensor) for name, tensor in saved}
    if found and config.kv_cache_scheme not in (None, "fp8"):
        raise CheckpointError(
            f"{folder}: the KV cache's scales were calibrated for {config.kv_cache_scheme:.40}, "
            f"so an FP8 cache cannot use them; {_ADVICE}"
        )

    def first(layer: int, spellings: tuple[str, ...], default: float) -> float:
        names = (f"layers.{layer}.self_attn.{spelling}" for spelling in spellings)
        return next((found[name] for name in names if name in found), default)

    keys = [first(layer, _KEY_NAMES, 1.0) for layer in range(config.layers)]
    # As in SGLang, a scale for the keys alone serves the values too.
    return [{"k_scale": k, "v_scale": first(i, _VALUE_NAMES, k)} for i, k in enumerate(keys)]


def _number(origin: str, tensor: Tensor) -> float:
    if tensor.numel() != 1 or not tensor.is_floating_point():
        raise CheckpointError(
            f"{origin} is {tensor.dtype} {list(tensor.shape)}, but an FP8 KV cache needs one float "
            f"for all of a layer's heads; {_ADVICE}"
        )
    scale = float(tensor.double())
    if not LEAST_SCALE <= scale <= MOST_SCALE:
        raise CheckpointError(
            f"{origin} is {scale:g}, but an FP8 KV cache needs a scale from {LEAST_SCALE:g} to "
            f"{MOST_SCALE:g}; {_ADVICE}"
        )
    return scale

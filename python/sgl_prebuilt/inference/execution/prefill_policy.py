"""Chooses the prefill's attention backend, and then whether prefill runs in graphs."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from sgl_prebuilt.inference.model.attention import PrefillAttention

_SETTINGS = {"auto": None, "on": True, "piecewise": True, "off": False}


class PrefillPolicy(NamedTuple):
    backend: str
    piecewise: bool
    reason: str

    def __str__(self) -> str:
        mode = "in piecewise graphs" if self.piecewise else "eagerly"
        return f"prefill runs {mode}, with {self.backend} attention: {self.reason}"


def resolve_prefill(
    *,
    prefill_graph: str | bool | None,
    attention_backend: str,
    backends: Mapping[str, type[PrefillAttention]],
    device_type: str,
    dtype: torch.dtype,
    graphs_enabled: bool,
    model_allows: bool,
) -> PrefillPolicy:
    """An explicit setting overrides the backend's `suits_capture`, which overrides the default."""
    explicit = _parse(prefill_graph)
    on_gpu = device_type == "cuda"
    # Resolve "auto" first, so that `suits_capture` also applies to an automatically chosen backend.
    backend = attention_backend
    if backend == "auto":
        backend = "triton" if on_gpu and dtype != torch.float32 else "sdpa"
    if not isinstance(backend, str) or backend not in backends:
        raise ValueError(
            f"attention_backend must be auto, {' or '.join(backends)}, got {backend!r}"
        )

    if not on_gpu:
        piecewise, reason = False, "graphs need a GPU"
    elif not graphs_enabled:
        piecewise, reason = False, "disable_cuda_graph is set"
    elif not model_allows:
        piecewise, reason = False, "the model does not declare that it can be captured"
    else:
        piecewise, reason = True, "the default for this model on a GPU"

    if piecewise and not backends[backend].suits_capture:
        piecewise, reason = False, f"the {backend} backend does not suit capture"

    if explicit and not on_gpu:
        raise ValueError(
            f"prefill_graph is on, but graphs need a GPU, and this is the {device_type}"
        )
    if explicit is not None:
        piecewise, reason = explicit, f"prefill_graph is {'on' if explicit else 'off'}"
    return PrefillPolicy(backend, piecewise, reason)


def _parse(setting: str | bool | None) -> bool | None:
    if setting is None or isinstance(setting, bool):
        return setting
    if not isinstance(setting, str) or setting not in _SETTINGS:
        raise ValueError(f"prefill_graph must be auto, on or off, got {setting!r}")
    return _SETTINGS[setting]

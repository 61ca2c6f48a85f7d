"""Prebuilt CUDA and Triton kernels for LLM inference.

Importing this package imports no torch and makes no driver call. The ops appear in
`torch.ops.sgl_prebuilt` as soon as torch is imported too, in either order.
"""

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING, Any

from sgl_prebuilt._import_hook import after_import as _after_import
from sgl_prebuilt.errors import (
    BuildError,
    CheckpointError,
    DriverError,
    Error,
    NumericalError,
    PackError,
    RecordingError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from sgl_prebuilt._version import __version__
    from sgl_prebuilt.diffusion.sana import patch_sana, unpatch_sana
    from sgl_prebuilt.inference.attention import PrefillAttention, register_attention_backend
    from sgl_prebuilt.inference.engine import Engine
    from sgl_prebuilt.ops import (
        bias_silu,
        fused_add_rmsnorm,
        fused_linear,
        fused_moe,
        gated_residual,
        gelu_and_mul,
        gelu_tanh_and_mul,
        gemma_fused_add_rmsnorm,
        gemma_rmsnorm,
        layernorm_modulate,
        moe_align,
        moe_align_block_size,
        moe_grouped_gemm,
        moe_silu_and_mul,
        moe_sum,
        paged_decode_attention,
        paged_prefill_attention,
        rmsnorm,
        rope_and_store_kv,
        rotary_embedding,
        sample,
        sgl_per_token_quant_fp8,
        silu_and_mul,
        store_kv,
        top_k_renorm_prob,
        top_p_renorm_prob,
        topk_sigmoid,
        topk_softmax,
    )
    from sgl_prebuilt.recording.activation import use_recorded_kernels
    from sgl_prebuilt.runtime.capture import eager_break
    from sgl_prebuilt.runtime.graphs import BreakableGraph
    from sgl_prebuilt.runtime.guard import BitExactGuard
    from sgl_prebuilt.runtime.kernels import load_kernels

__all__ = [
    "BitExactGuard",
    "BreakableGraph",
    "BuildError",
    "CheckpointError",
    "DriverError",
    "Engine",
    "Error",
    "NumericalError",
    "PackError",
    "PrefillAttention",
    "RecordingError",
    "UnsupportedError",
    "__version__",
    "bias_silu",
    "eager_break",
    "fused_add_rmsnorm",
    "fused_linear",
    "fused_moe",
    "gated_residual",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "layernorm_modulate",
    "load_kernels",
    "moe_align",
    "moe_align_block_size",
    "moe_grouped_gemm",
    "moe_silu_and_mul",
    "moe_sum",
    "paged_decode_attention",
    "paged_prefill_attention",
    "patch_sana",
    "register_attention_backend",
    "rmsnorm",
    "rope_and_store_kv",
    "rotary_embedding",
    "sample",
    "sgl_per_token_quant_fp8",
    "silu_and_mul",
    "store_kv",
    "top_k_renorm_prob",
    "top_p_renorm_prob",
    "topk_sigmoid",
    "topk_softmax",
    "unpatch_sana",
    "use_recorded_kernels",
]

_HOMES = {
    "__version__": "_version",
    "Engine": "inference.engine",
    "PrefillAttention": "inference.attention",
    "register_attention_backend": "inference.attention",
    "BreakableGraph": "runtime.graphs",
    "eager_break": "runtime.capture",
    "patch_sana": "diffusion.sana",
    "unpatch_sana": "diffusion.sana",
    "BitExactGuard": "runtime.guard",
    "load_kernels": "runtime.kernels",
    "use_recorded_kernels": "recording.activation",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = _import_module(f"{__name__}.{_HOMES.get(name, 'ops')}")
    value = globals()[name] = getattr(home, name)
    return value


def __dir__() -> list[str]:
    return list(__all__)


# The builder runs from the source tree, where there is no launcher yet.
if _find_spec(f"{__name__}._launcher"):
    _after_import("torch", lambda: _import_module(f"{__name__}.ops"))

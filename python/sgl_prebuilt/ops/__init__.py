"""The ops. Importing this registers each of them in `torch.ops.sgl_prebuilt`."""

from sgl_prebuilt.ops.activation import gelu_and_mul, gelu_tanh_and_mul, silu_and_mul
from sgl_prebuilt.ops.decode_attention import paged_decode_attention
from sgl_prebuilt.ops.kv_store import store_kv
from sgl_prebuilt.ops.norm import fused_add_rmsnorm, gemma_fused_add_rmsnorm, gemma_rmsnorm, rmsnorm
from sgl_prebuilt.ops.rotary import rotary_embedding
from sgl_prebuilt.ops.sampling import sample

__all__ = [
    "fused_add_rmsnorm",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "paged_decode_attention",
    "rmsnorm",
    "rotary_embedding",
    "sample",
    "silu_and_mul",
    "store_kv",
]

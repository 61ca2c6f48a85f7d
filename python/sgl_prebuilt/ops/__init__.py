"""The ops. Importing this registers each of them in `torch.ops.sgl_prebuilt`."""

from sgl_prebuilt.ops.activation import (
    gelu_and_mul,
    gelu_tanh_and_mul,
    moe_silu_and_mul,
    silu_and_mul,
)
from sgl_prebuilt.ops.adaln import layernorm_modulate
from sgl_prebuilt.ops.decode_attention import paged_decode_attention
from sgl_prebuilt.ops.kv_store import store_kv
from sgl_prebuilt.ops.linear import fused_linear
from sgl_prebuilt.ops.moe_alignment import moe_align, moe_align_block_size
from sgl_prebuilt.ops.moe_gemm import moe_grouped_gemm
from sgl_prebuilt.ops.moe_layer import fused_moe
from sgl_prebuilt.ops.moe_reduce import moe_sum
from sgl_prebuilt.ops.moe_routing import topk_sigmoid, topk_softmax
from sgl_prebuilt.ops.norm import fused_add_rmsnorm, gemma_fused_add_rmsnorm, gemma_rmsnorm, rmsnorm
from sgl_prebuilt.ops.pointwise import bias_silu, gated_residual
from sgl_prebuilt.ops.prefill_attention import paged_prefill_attention
from sgl_prebuilt.ops.quant_fp8 import sgl_per_token_quant_fp8
from sgl_prebuilt.ops.renorm import top_k_renorm_prob, top_p_renorm_prob
from sgl_prebuilt.ops.rope_store import rope_and_store_kv
from sgl_prebuilt.ops.rotary import rotary_embedding
from sgl_prebuilt.ops.sampling import sample

__all__ = [
    "bias_silu",
    "fused_add_rmsnorm",
    "fused_linear",
    "fused_moe",
    "gated_residual",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "layernorm_modulate",
    "moe_align",
    "moe_align_block_size",
    "moe_grouped_gemm",
    "moe_silu_and_mul",
    "moe_sum",
    "paged_decode_attention",
    "paged_prefill_attention",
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
]

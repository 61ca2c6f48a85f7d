"""The public ops. Importing this registers each in `torch.ops.sgl_prebuilt`."""

import typing as _typing

from sgl_prebuilt.ops.attention.decode_attention import (
    paged_decode_attention as paged_decode_attention,
)
from sgl_prebuilt.ops.attention.kv_store import store_kv as store_kv
from sgl_prebuilt.ops.attention.prefill_attention import (
    paged_prefill_attention as paged_prefill_attention,
)
from sgl_prebuilt.ops.attention.rope_store import rope_and_store_kv as rope_and_store_kv
from sgl_prebuilt.ops.attention.rotary import rotary_embedding as rotary_embedding
from sgl_prebuilt.ops.gemm.fp8_gemm import fp8_scaled_mm as fp8_scaled_mm
from sgl_prebuilt.ops.gemm.linear import fused_linear as fused_linear
from sgl_prebuilt.ops.gemm.linear_4bit import fused_linear_4bit as fused_linear_4bit
from sgl_prebuilt.ops.gemm.quant_fp8 import sgl_per_token_quant_fp8 as sgl_per_token_quant_fp8
from sgl_prebuilt.ops.gemm.quant_groups import (
    sgl_per_token_group_quant_8bit as sgl_per_token_group_quant_8bit,
)
from sgl_prebuilt.ops.moe.moe_4bit import fused_moe_4bit as fused_moe_4bit
from sgl_prebuilt.ops.moe.moe_alignment import (
    moe_align as moe_align,
    moe_align_block_size as moe_align_block_size,
)
from sgl_prebuilt.ops.moe.moe_gemm import moe_grouped_gemm as moe_grouped_gemm
from sgl_prebuilt.ops.moe.moe_layer import fused_moe as fused_moe
from sgl_prebuilt.ops.moe.moe_reduce import moe_sum as moe_sum
from sgl_prebuilt.ops.moe.moe_routing import (
    topk_sigmoid as topk_sigmoid,
    topk_softmax as topk_softmax,
)
from sgl_prebuilt.ops.norm.activation import (
    gelu_and_mul as gelu_and_mul,
    gelu_tanh_and_mul as gelu_tanh_and_mul,
    moe_silu_and_mul as moe_silu_and_mul,
    silu_and_mul as silu_and_mul,
)
from sgl_prebuilt.ops.norm.adaln import layernorm_modulate as layernorm_modulate
from sgl_prebuilt.ops.norm.norm import (
    fused_add_rmsnorm as fused_add_rmsnorm,
    gemma_fused_add_rmsnorm as gemma_fused_add_rmsnorm,
    gemma_rmsnorm as gemma_rmsnorm,
    rmsnorm as rmsnorm,
)
from sgl_prebuilt.ops.norm.pointwise import bias_silu as bias_silu, gated_residual as gated_residual
from sgl_prebuilt.ops.sampling.renorm import (
    top_k_renorm_prob as top_k_renorm_prob,
    top_p_renorm_prob as top_p_renorm_prob,
)
from sgl_prebuilt.ops.sampling.sampling import sample as sample

if not _typing.TYPE_CHECKING:  # a type checker takes the names from the imports
    __all__ = sorted(name for name, value in globals().items() if callable(value))

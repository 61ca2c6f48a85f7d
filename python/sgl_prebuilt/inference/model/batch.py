"""The tokens of one step, from all its sequences, and how they enter and attend to the cache."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from sgl_prebuilt.inference.checkpoint.kv_scales import KvScales
from sgl_prebuilt.inference.model.attention import Attention
from sgl_prebuilt.ops import rope_and_store_kv
from sgl_prebuilt.ops.attention.decode_step import rope_and_attend


class Heads(NamedTuple):
    """A layer's settings for attention."""

    query_heads: int
    #: The weights of an RMSNorm of each query head and of each key head.
    norms: tuple[Tensor | None, Tensor | None]
    norm_offset: float
    eps: float
    scale: float
    #: The keywords `window`, `sinks`, `k_scale` and `v_scale`, each only if the layer has it.
    options: dict[str, Any]
    #: The last two of those, which storing a token needs too.
    kv_scales: KvScales


class Batch(Protocol):
    def attend(
        self, qkv: Tensor, cos_sin: Tensor, caches: tuple[Tensor, Tensor], heads: Heads
    ) -> Tensor:
        """Rotates and stores the tokens, and gives `[tokens, heads, head_dim]`."""


class PrefillBatch(NamedTuple):
    positions: Tensor
    #: Where each token's key and value go in the cache; -1 for nowhere.
    slots: Tensor
    attention: Attention

    def attend(
        self, qkv: Tensor, cos_sin: Tensor, caches: tuple[Tensor, Tensor], heads: Heads
    ) -> Tensor:
        rope_and_store_kv(
            qkv,
            self.positions,
            cos_sin,
            *caches,
            self.slots,
            *heads.norms,
            heads.eps,
            norm_offset=heads.norm_offset,
            **heads.kv_scales,
        )
        return self.attention(qkv[:, : heads.query_heads], *caches, heads.scale, **heads.options)


class DecodeBatch(NamedTuple):
    """One token for each sequence, which `seq_lens` already counts."""

    page_table: Tensor
    seq_lens: Tensor

    def attend(
        self, qkv: Tensor, cos_sin: Tensor, caches: tuple[Tensor, Tensor], heads: Heads
    ) -> Tensor:
        out = qkv.new_empty((len(qkv), heads.query_heads, qkv.shape[2]))
        rope_and_attend(
            *(qkv, cos_sin, *caches, *self, *heads.norms, heads.eps, heads.scale, out),
            norm_offset=heads.norm_offset,
            **heads.options,
        )
        return out

"""The rule for which keys a query sees, and the reference for attention that follows it."""

import math

import torch
from torch import Tensor

from sgl_prebuilt.ops.attention.paged_cache import Sequences


def keys_seen(length: int, later_queries: Tensor) -> Tensor:
    """A query sees so many of its sequence's first keys, as in Run::seen_by."""
    return length - later_queries


def attention_scale(scale: float | None, head_dim: int) -> float:
    return 1 / math.sqrt(head_dim) if scale is None else scale


def log2_scale(scale: float | None, head_dim: int) -> float:
    """For kernels, which raise 2 to a score."""
    return attention_scale(scale, head_dim) * math.log2(math.e)


def attend(query: Tensor, sequences: Sequences, sequence: int, scale: float | None) -> Tensor:
    """The reference for one sequence, whose last tokens are `query`."""
    present, keys, values = sequences.cache.gather(sequences.slots_of(sequence))
    length, later_queries = len(present), torch.arange(len(query)).flip(0)
    unseen = torch.arange(length)[present] >= keys_seen(length, later_queries)[:, None]
    grouped = query.float().unflatten(1, (sequences.cache.kv_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * attention_scale(scale, query.shape[2])
    weights = scores.masked_fill_(unseen, -math.inf).softmax(-1)
    # softmax's own sum drifts over a long context, by more on a CPU with narrower vectors.
    weights = weights.div_(weights.sum(-1, keepdim=True)).masked_fill_(unseen, 0)
    return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2)

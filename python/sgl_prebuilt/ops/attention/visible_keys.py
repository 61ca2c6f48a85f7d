"""The rule for which keys a query sees, and the reference for attention that follows it."""

import math

import torch
from torch import Tensor

from sgl_prebuilt.ops.attention.paged_cache import Sequences


def keys_seen(length: int, later_queries: Tensor) -> Tensor:
    """A query sees no more of its sequence's first keys, as in Run::seen_by."""
    return length - later_queries


def attention_scale(scale: float | None, head_dim: int) -> float:
    return 1 / math.sqrt(head_dim) if scale is None else scale


def log2_scale(scale: float | None, head_dim: int) -> float:
    """For kernels, which raise 2 to a score."""
    return attention_scale(scale, head_dim) * math.log2(math.e)


def attend(
    query: Tensor, sequences: Sequences, sequence: int, scale: float | None, sinks: Tensor | None
) -> Tensor:
    """The reference for one sequence, whose last tokens are `query`."""
    slots, window = sequences.slots_of(sequence), sequences.most_seen
    ends = keys_seen(len(slots), torch.arange(len(query)).flip(0))[:, None]
    first = max(len(slots) - len(query) + 1 - window, 0)
    present, keys, values = sequences.cache.gather(slots[first:])
    positions = torch.arange(first, max(len(slots), first))[present]
    unseen = (positions >= ends) | (positions < ends - window)
    grouped = query.float().unflatten(1, (sequences.cache.kv_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * attention_scale(scale, query.shape[2])
    scores = scores.masked_fill_(unseen, -math.inf)
    if sinks is not None:
        own = sinks.view(*scores.shape[:2], 1, 1).expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, own], -1)
    weights = scores.softmax(-1)
    # softmax's own sum drifts over a long context, by more on a CPU with narrower vectors.
    weights = weights.div_(weights.sum(-1, keepdim=True))[..., : len(keys)].masked_fill_(unseen, 0)
    return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2)

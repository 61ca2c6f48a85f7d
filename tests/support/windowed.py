"""Drawn cases of attention with windows and sinks, and their oracle."""

import torch

from support.numerics import assert_rounded
from support.paged_problem import Problem


def oracle(query, keys, values, window, sinks):
    keys, values = (
        t.double().repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (keys, values)
    )
    scores = torch.einsum("qhd,khd->hqk", query.double(), keys) / query.shape[2] ** 0.5
    positions = torch.arange(len(keys), device=keys.device)
    behind = positions[len(keys) - len(query) :, None] - positions
    weights = scores.exp() * ((behind >= 0) & (behind < (window or len(keys))))
    mass = weights.sum(-1, keepdim=True) + (
        0 if sinks is None else sinks.double().exp()[:, None, None]
    )
    return torch.einsum("hqk,khd->qhd", weights / mass, values)


def draw_case(draw, dtype, device, most_new):
    """Every slot before the first query's window holds NaN."""
    longest = 300 if device == "cpu" else draw.choice((300, 3000))
    new = [int(most_new ** draw.random()) for _ in range(int(9 ** draw.random()))]
    lengths = [count + int(longest ** draw.random() ** 0.5) - 1 for count in new]
    window = draw.choice((None, 2**40, *(int(longest ** draw.random()) for _ in range(6))))
    group, kv_heads = draw.choice((1, 2, 8, 12)), draw.choice((1, 2))
    head_dim, page_size = draw.choice((64, 96, 128, 256)), draw.choice((1, 7, 16, 128))
    problem = Problem(lengths, group * kv_heads, kv_heads, head_dim, page_size, dtype, device)
    for pages, length, count in zip(problem.table, lengths, new, strict=True):
        unseen = torch.arange(max(length - count + 1 - (window or length), 0), device=device)
        problem.caches[:, pages[unseen // page_size], unseen % page_size] = torch.nan
    sinks = 6 * torch.randn(group * kv_heads, device=device) if draw.random() < 0.6 else None
    return problem, new, {"window": window, "sinks": sinks}


def check(result, query, problem, new, options):
    own = zip(query.split(new), problem.dense, strict=True)
    expected = torch.cat([oracle(rows, *dense, **options) for rows, dense in own])
    assert_rounded(result, expected, row_slack=max(1.5 * torch.finfo(result.dtype).eps, 3e-5))

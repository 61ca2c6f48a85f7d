"""All the attention ops with a sliding window, and with sinks."""

import random
from itertools import accumulate

import pytest
import torch

import sgl_prebuilt as sp
from sgl_prebuilt.ops.attention.decode_step import rope_and_attend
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


def cases(seed, dtype, device, most_new=1):
    draw = random.Random(f"{seed} {dtype}")
    return (draw_case(draw, dtype, device, most_new) for _ in range(10 if device == "cuda" else 2))


@pytest.mark.parametrize("seed", range(3))
def test_decoding(seed, dtype, device):
    for problem, new, options in cases(seed, dtype, device):
        check(problem.run(**options), problem.query, problem, new, options)


@pytest.mark.parametrize("most_new", [6, 60, 600])
def test_prefill(most_new, dtype, device):
    for problem, new, options in cases(most_new, dtype, device, most_new):
        query = (3 * torch.randn(sum(new), *problem.query.shape[1:], device=device)).to(dtype)
        paged = *problem.caches, problem.table, problem.lengths
        starts = problem.lengths.new_tensor([0, *accumulate(new)])
        result = sp.paged_prefill_attention(query, *paged, starts, **options)
        check(result, query, problem, new, options)


@pytest.mark.parametrize("seed", range(2))
def test_a_whole_decode_step(seed, dtype, device):
    for problem, new, options in cases(seed, dtype, device):
        last = torch.stack([dense[:, -1].flatten(0, 1) for dense in problem.dense])
        qkv, out = torch.cat([problem.query, last], 1), torch.empty_like(problem.query)
        unturned = (
            torch.eye(2, device=device)[0].repeat_interleave(qkv.shape[2] // 2).repeat(4000, 1)
        )
        paged = *problem.caches, problem.table, problem.lengths
        if device == "cuda":
            torch.cuda.synchronize()
        rope_and_attend(
            qkv, unturned, *paged, None, None, 0.0, qkv.shape[2] ** -0.5, out, **options
        )
        check(out, problem.query, problem, new, options)


def test_an_empty_sequence_gives_zeros_beside_a_sink(dtype, device):
    problem = Problem([0, 5], 4, 2, 64, 16, dtype, device)
    assert not problem.run(sinks=torch.ones(4, device=device))[0].any()


def test_refusals():
    problem = Problem([5], 4, 2, 64, 16, torch.float32, "cpu")
    for window in (0, -1):
        with pytest.raises(ValueError, match="window must be at least 1, or None"):
            problem.run(window=window)
    with pytest.raises(ValueError, match="sinks"):
        problem.run(sinks=torch.ones(2))

"""All the attention ops with a sliding window, and with sinks."""

import random
from itertools import accumulate

import pytest
import torch

import sgl_prebuilt as sp
from sgl_prebuilt.ops.attention.decode_step import rope_and_attend
from support.paged_problem import Problem
from support.windowed import check, draw_case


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

from itertools import accumulate

import pytest
import torch

import sgl_prebuilt as sp
from support.numerics import Framed, assert_rounded, poison
from support.paged_problem import Problem

# (new tokens, all tokens): whole prompts, later chunks, one token, and none.
RUNS = [(1, 1), (64, 64), (0, 9), (130, 130), (17, 300), (1, 77), (65, 128)]


def oracle(query, dense):
    keys, values = dense.double().repeat_interleave(query.shape[1] // dense.shape[2], 2)
    scores = torch.einsum("qhd,khd->hqk", query.double(), keys) * query.shape[2] ** -0.5
    seen = torch.ones_like(scores[0], dtype=torch.bool).tril(len(keys) - len(query))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(2), values)


@pytest.mark.parametrize(
    ("head_dim", "page_size", "offset"),
    [
        (64, 16, 0),
        (128, 16, 0),
        (80, 1, 0),
        (128, 256, 0),
        (64, 7, 0),
        (17, 16, 0),
        (256, 16, 0),
        (64, 16, 1),
    ],
)
def test_ragged_runs(head_dim, page_size, offset, dtype, device):
    new, lengths = zip(*RUNS, strict=True)
    problem = Problem(lengths, 6, 2, head_dim, page_size, dtype, device)
    query = Framed(
        (torch.randn(sum(new), 6, head_dim, device=device) * 3).to(dtype), offset, 8
    ).view
    out = Framed(poison(*query.shape, dtype=dtype, device=device), offset, 8)
    starts = problem.lengths.new_tensor([0, *accumulate(new)])
    sp.paged_prefill_attention(
        query, *problem.caches, problem.table, problem.lengths, starts, out=out.view
    )
    expected = torch.cat(list(map(oracle, query.split(new), problem.dense)))
    assert_rounded(out.view, expected, row_slack=max(torch.finfo(dtype).eps, 2e-5))
    out.assert_frame_intact()


def test_wild_pages_lengths_and_starts_stay_in_bounds(dtype, device):
    problem = Problem([40, 40, 40], 4, 2, 64, 16, dtype, device)
    problem.caches.nan_to_num_(1)
    problem.table[0] = torch.tensor([-1, 2**31 - 1, 10, -(2**31)])
    query = torch.randn(30, 4, 64, device=device).to(dtype)
    lengths = problem.lengths.new_tensor([40, 2**31 - 1, -7])
    for starts in ([-5, 10, 20, 2**31 - 1], [2**31 - 1, 3, -(2**31), 9]):
        out = Framed(torch.ones_like(query))
        starts = lengths.new_tensor(starts)
        sp.paged_prefill_attention(
            query, *problem.caches, problem.table, lengths, starts, out=out.view
        )
        out.assert_frame_intact()
        assert out.view.isfinite().all()

import random
from itertools import accumulate

import pytest
import torch

import sgl_prebuilt as sp
from sgl_prebuilt.ops.attention import prefill_attention
from support.numerics import Framed, assert_rounded, poison
from support.paged_problem import Problem

# (new tokens, all tokens): whole prompts, later chunks, one token, and none.
RUNS = [(1, 1), (64, 64), (0, 9), (130, 130), (17, 300), (1, 77), (65, 128)]


@pytest.fixture(params=[False, True], ids=["tiles", "rows alone"])
def either_way(request, device, monkeypatch):
    """A factor for the scale, which keeps the two ways' plans apart in the cache of plans."""
    if request.param and device == "cpu":
        pytest.skip("the reference has one way")
    monkeypatch.setattr(prefill_attention, "suits_rows_alone", lambda *_: request.param)
    return 1 + 1e-12 * (1 + request.param)


def oracle(query, dense):
    keys, values = dense.double().repeat_interleave(query.shape[1] // dense.shape[2], 2)
    scores = torch.einsum("qhd,khd->hqk", query.double(), keys) * query.shape[2] ** -0.5
    seen = torch.ones_like(scores[0], dtype=torch.bool).tril(len(keys) - len(query))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(2), values)


def check(runs, heads, kv_heads, head_dim, page_size, dtype, device, offset=0, head_first=False):
    new, lengths = zip(*runs, strict=True)
    problem = Problem(lengths, heads, kv_heads, head_dim, page_size, dtype, device)
    if head_first:
        problem.caches = problem.caches.transpose(2, 3).contiguous().transpose(2, 3)
    query = (torch.randn(sum(new), heads, head_dim, device=device) * 3).to(dtype)
    query = Framed(query, offset, 8).view
    out = Framed(poison(*query.shape, dtype=dtype, device=device), offset, 8)
    starts = problem.lengths.new_tensor([0, *accumulate(new)])
    given = query, *problem.caches, problem.table, problem.lengths, starts
    sp.paged_prefill_attention(*given, out=out.view)
    expected = torch.cat(list(map(oracle, query.split(new), problem.dense)))
    assert_rounded(out.view, expected, row_slack=max(torch.finfo(dtype).eps, 2e-5))
    out.assert_frame_intact()
    if device == "cuda":
        assert torch.equal(sp.paged_prefill_attention(*given), out.view)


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
        (96, 48, 0),
        (136, 2, 0),
        (64, 16, 1),
    ],
)
def test_ragged_runs(head_dim, page_size, offset, dtype, device):
    check(RUNS, 6, 2, head_dim, page_size, dtype, device, offset)


@pytest.mark.parametrize("head_dim", [64, 128])
def test_a_head_first_cache(head_dim, device):
    check(RUNS, 6, 2, head_dim, 16, torch.bfloat16, device, head_first=True)


@pytest.mark.parametrize(("heads", "head_dim"), [(8, 64), (8, 128), (6, 40), (2, 72), (4, 256)])
@pytest.mark.parametrize(
    "runs",
    [[(16, 4099)], [(70, 1100), (0, 5), (3, 3), (1, 300)], [(2, 9), (200, 2049), (33, 1024)]],
)
def test_a_few_tokens_after_a_long_prefix(runs, heads, head_dim, device):
    check(runs, heads, 2, head_dim, 16, torch.bfloat16, device)


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize(
    "runs",
    [
        [(1, 3000), (1, 1), (1, 700), (1, 65)],
        [(0, 9), (3, 2500), (0, 0), (0, 50), (1, 600)],
        [(2, 2), (3, 7), (1, 30)] * 11,
    ],
)
def test_about_one_token_for_each_sequence(runs, head_dim, device):
    check(runs, 12, 3, head_dim, 4, torch.bfloat16, device)


@pytest.mark.parametrize("length", [40, 3000])
def test_rows_of_no_sequence_are_left_alone(length, either_way, device):
    problem = Problem([length], 4, 2, 64, 16, torch.float16, device)
    query = torch.randn(9, 4, 64, device=device).half()
    out, starts = torch.full_like(query, 7), problem.lengths.new_tensor([2, 6])
    given = query, *problem.caches, problem.table, problem.lengths, starts
    sp.paged_prefill_attention(*given, either_way, out)
    assert (out == 7).flatten(1).all(1).tolist() == [True] * 2 + [False] * 4 + [True] * 3


@pytest.mark.parametrize("seed", range(12))
def test_random_batches(seed, device):
    pick = random.Random(seed)
    lengths = [
        pick.choice((1, 16, 128, 256)) * pick.randint(1, 3) + pick.randint(-1, 1) for _ in range(5)
    ]
    runs = [(pick.randint(0, length), length) for length in lengths]
    group, kv_heads = (1, 2, 3, 4, 5, 7, 8, 16, 33, 64, 65, 4)[seed], pick.randint(1, 2)
    head_dim, page_size = pick.choice((40, 64, 72, 128)), pick.choice((16, 32, 64))
    dtype = pick.choice((torch.bfloat16, torch.float16))
    check(runs, group * kv_heads, kv_heads, head_dim, page_size, dtype, device)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_drawn_shapes(seed):
    pick = random.Random(seed)
    batch, most_new = pick.choice((1, 3, 20, 70)), pick.choice((3, 40, 700))
    longest_prefix = (0, 200, 5000)[seed % 3]
    new = [int((most_new + 1) ** pick.random()) for _ in range(batch)]
    runs = [(n, n + int((longest_prefix + 1) ** pick.random()) - 1) for n in new]
    group, kv_heads = pick.choice((1, 2, 5, 7, 12, 16)), pick.choice((1, 2, 5))
    head_dim, page_size = (64, 96, 128, 256)[seed % 4], pick.choice((1, 2, 7, 16, 48, 256))
    dtype = pick.choice((torch.bfloat16, torch.float16))
    check(runs, group * kv_heads, kv_heads, head_dim, page_size, dtype, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 96, 128, 256])
@pytest.mark.parametrize("batch", [40, 64])
def test_blocks_deal_themselves_several_rounds_of_ragged_prompts(batch, head_dim):
    check([(i * 37 % 200,) * 2 for i in range(batch)], 12, 4, head_dim, 4, torch.bfloat16, "cuda")


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize(("group", "page_size"), [(5, 128), (12, 32), (6, 1)])
def test_long_prompts_whose_groups_are_cut_into_packs(group, page_size):
    check([(2500, 2600)], 2 * group, 2, 128, page_size, torch.bfloat16, "cuda")


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_one_graph_suits_every_set_of_lengths():
    problem = Problem([6000] * 4, 8, 2, 128, 16, torch.bfloat16, "cuda")
    query, starts = torch.randn(300, 8, 128, device="cuda").bfloat16(), problem.lengths.new_zeros(5)
    given = query, *problem.caches, problem.table, problem.lengths, starts
    out = sp.paged_prefill_attention(*given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        sp.paged_prefill_attention(*given, out=out)
    for new, lengths in (
        ([75] * 4, [75] * 4),
        ([1, 0, 297, 2], [6000, 0, 400, 3001]),
        ([300, 0, 0, 0], [6000] * 4),
    ):
        starts.copy_(torch.tensor([0, *accumulate(new)]))
        problem.lengths.copy_(torch.tensor(lengths))
        out.fill_(torch.nan)
        graph.replay()
        dense = [whole[:, :length] for whole, length in zip(problem.dense, lengths, strict=True)]
        expected = torch.cat(list(map(oracle, query.split(new), dense)))
        assert_rounded(out, expected, row_slack=torch.finfo(out.dtype).eps)


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_more_tiles_than_sms_and_more_sequences_than_are_sorted_at_once(head_dim):
    runs = [(2100, 2100), (300, 5000), *((i % 5, 4 + i % 150) for i in range(1100))]
    check(runs, 16, 4, head_dim, 16, torch.bfloat16, "cuda")


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("scale", [-0.1, 1e-35, 0.1, 3.0])
def test_missing_pages_and_tokens_that_see_nothing(scale, head_dim, either_way, device):
    scale *= either_way
    problem = Problem([300, 5, 40], 4, 2, head_dim, 16, torch.float16, device)
    problem.table[0, [0, 9, 18]] = -1
    problem.table[2] = 10_000
    query = torch.randn(600, 4, head_dim, device=device).half()
    starts = problem.lengths.new_tensor([0, 290, 590, 600])
    given = query, *problem.caches, problem.table, problem.lengths, starts
    expected = sp.paged_prefill_attention(
        *(t.cpu().float() if t.is_floating_point() else t.cpu() for t in given), scale
    )
    assert not expected[290:585].any() and expected[585:590].any(2).all()
    assert_rounded(sp.paged_prefill_attention(*given, scale).cpu(), expected, row_slack=1e-3)


def test_starts_that_are_padded_with_zeros(either_way, device):
    problem = Problem([9] * 6, 8, 2, 128, 16, torch.bfloat16, device)
    query = torch.randn(5, 8, 128, device=device).bfloat16()
    starts = problem.lengths.new_tensor([0, 5, 0, 0, 0, 0, 0])
    given = query, *problem.caches, problem.table, problem.lengths, starts, either_way * 128**-0.5
    out = sp.paged_prefill_attention(*given, out=torch.zeros_like(query))
    assert_rounded(out, oracle(query, problem.dense[0]), row_slack=torch.finfo(out.dtype).eps)


@pytest.mark.parametrize("length", [40, 2000])
def test_wild_pages_lengths_and_starts_stay_in_bounds(length, dtype, either_way, device):
    problem = Problem([length] * 3, 4, 2, 64, 16, dtype, device)
    problem.caches.nan_to_num_(1)
    problem.table[0, :4] = torch.tensor([-1, 2**31 - 1, 10, -(2**31)])
    query = torch.randn(30, 4, 64, device=device).to(dtype)
    lengths = problem.lengths.new_tensor([40, 2**31 - 1, -7])
    for starts in ([-5, 10, 20, 2**31 - 1], [2**31 - 1, 3, -(2**31), 9], [0, 30, 0, 30]):
        out = Framed(torch.ones_like(query))
        starts = lengths.new_tensor(starts)
        sp.paged_prefill_attention(
            query, *problem.caches, problem.table, lengths, starts, either_way, out.view
        )
        out.assert_frame_intact()
        assert out.view.isfinite().all()

import random

import pytest
import torch

import sgl_prebuilt as sp
from support.numerics import Framed, poison
from support.paged_problem import Problem


@pytest.mark.parametrize(
    ("heads", "kv_heads"),
    [(4, 4), (4, 2), (9, 3), (32, 8), (14, 2), (8, 1), (24, 2), (32, 2), (71, 1)],
)
@pytest.mark.parametrize("head_dim", [64, 128])
def test_gqa_ratios(heads, kv_heads, head_dim, device):
    problem = Problem(
        [1, 16, 17, 127, 129, 700], heads, kv_heads, head_dim, 16, torch.bfloat16, device
    )
    problem.check(problem.run())


@pytest.mark.parametrize("head_dim", [8, 17, 64, 80, 96, 128, 192, 256])
def test_head_sizes(head_dim, dtype, device):
    problem = Problem([0, 5, 300], 6, 2, head_dim, 16, dtype, device)
    problem.check(problem.run())


@pytest.mark.parametrize("page_size", [1, 7, 64, 256])
def test_page_sizes(page_size, device):
    problem = Problem([1, 64, 513], 8, 2, 64, page_size, torch.float16, device)
    problem.check(problem.run())


@pytest.mark.parametrize("lengths", [[20_000], [40, 3], [150] * 140], ids=["long", "short", "wide"])
def test_many_splits_and_none(lengths, device):
    problem = Problem(lengths, 8, 4, 64, 16, torch.bfloat16, device)
    problem.check(problem.run())


def test_the_references_weights_sum_to_one_over_a_long_context():
    length = 2**18
    keys, values = torch.full((1, length, 1, 1), -2.5), torch.zeros(1, length, 1, 1)
    keys[0, 0], values[0, 0] = 0, 1  # the result is the first token's weight
    table, lengths = torch.zeros(1, 1).int(), torch.tensor([length]).int()
    result = sp.paged_decode_attention(torch.ones(1, 1, 1), keys, values, table, lengths)
    expected = keys.double().flatten().softmax(0)[0].item()
    assert result.item() == pytest.approx(expected, rel=2e-6, abs=0)


@pytest.mark.parametrize("scale", [0.0, 1.0, -0.3])
def test_scale(scale, device):
    problem = Problem([200], 4, 2, 64, 16, torch.bfloat16, device)
    problem.check(problem.run(scale=scale), scale)


@pytest.mark.parametrize(("offset", "padding"), [(0, 8), (1, 0), (0, 3)])
def test_views(offset, padding, device):
    problem = Problem([33, 400], 8, 2, 64, 16, torch.bfloat16, device)
    problem.query = Framed(problem.query, offset, padding).view
    problem.caches = Framed(problem.caches, offset, padding).view
    problem.table = Framed(problem.table, 1, 3).view
    out = Framed(poison(2, 8, 64, dtype=torch.bfloat16, device=device), offset, padding)
    problem.check(problem.run(out=out.view))
    out.assert_frame_intact()


def test_wild_pages_and_lengths_stay_in_bounds(dtype, device):
    problem = Problem([320, 320, 320, 320], 4, 2, 64, 16, dtype, device)
    problem.table = problem.table[:, :20]
    problem.table[0, :9] = -1
    problem.table[1] = 2**31 - 1
    problem.lengths[2:] = torch.tensor([2**31 - 1, -5])
    first, second, whole, last = problem.dense
    problem.dense = [first[:, 144:], second[:, :0], whole, last[:, :0]]
    problem.check(problem.run())


def test_unsupported_shapes(device):
    with pytest.raises(ValueError, match="multiple of 2 KV heads, got 3"):
        Problem([4], 3, 2, 64, 16, torch.float16, device).run()
    with pytest.raises(ValueError, match="from 1 to 256, got 512"):
        Problem([4], 2, 2, 512, 16, torch.float16, device).run()


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize(("batch", "longest"), [(1, 400), (40, 1500)], ids=["wide", "narrow"])
def test_both_block_sizes_with_several_splits(batch, longest, head_dim, device):
    problem = Problem(
        [longest, *range(1, 9 * batch - 8, 9)], 4, 1, head_dim, 16, torch.bfloat16, device
    )
    problem.check(problem.run())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "seed", [*range(11), pytest.param(11, marks=pytest.mark.unsanitized), *range(12, 16)]
)
def test_drawn_ragged_batches(seed):
    pick = random.Random(seed)
    batch, longest = pick.choice((2, 7, 40, 300)), pick.choice((700, 9000))
    lengths = [int(longest ** pick.random()) - 1 for _ in range(batch)]
    group, kv_heads = pick.choice((1, 4, 7, 12, 16)), pick.choice((1, 2, 5))
    head_dim, page_size = (64, 96, 128, 256)[seed % 4], pick.choice((1, 7, 16, 256))
    dtype = pick.choice((torch.bfloat16, torch.float16))
    problem = Problem(lengths, group * kv_heads, kv_heads, head_dim, page_size, dtype, "cuda")
    problem.check(result := problem.run())
    assert torch.equal(problem.run(), result)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(("batch", "longest"), [(70, 100), (280, 400), (67, 4000), (100, 5000)])
def test_more_blocks_than_fit_the_gpu(batch, longest, head_dim):
    lengths = [longest, *(i * 37 % 100 for i in range(batch - 1))]
    problem = Problem(lengths, 8, 4, head_dim, 16, torch.bfloat16, "cuda")
    problem.check(problem.run())


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_one_graph_suits_every_set_of_lengths():
    problem = Problem([5000] * 12, 16, 4, 128, 16, torch.bfloat16, "cuda")
    out, whole = problem.run(), problem.dense
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        problem.run(out=out)
    for lengths in ([5000] * 12, [0] * 12, [0] * 11 + [5000], [4999, 1, 64, 65, 0, 2000] * 2):
        problem.lengths.copy_(torch.tensor(lengths))
        problem.dense = [dense[:, :length] for dense, length in zip(whole, lengths, strict=True)]
        out.fill_(torch.nan)
        graph.replay()
        problem.check(out)

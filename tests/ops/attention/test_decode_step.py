import pytest
import torch

import sgl_prebuilt as sp
from sgl_prebuilt.ops.attention.decode_step import rope_and_attend
from support.numerics import Framed, assert_rounded, poison
from support.paged_problem import Problem


def angles_for(positions, head_dim, device):
    angles = torch.rand(positions, head_dim // 2, device=device) * 6.28
    return torch.cat([angles.cos(), angles.sin()], 1)


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(
    ("lengths", "group", "head_dim", "page_size"),
    [
        ([1, 16, 17, 0, 300], 4, 64, 16),
        ([1500], 2, 128, 16),
        ([*range(20), 700], 9, 80, 7),
        ([3, 4000, 0, 64, 65, 900] * 3, 12, 128, 16),
        ([33, 2], 1, 256, 1),
        ([40, 5], 3, 18, 16),
    ],
)
def test_it_is_rope_then_attention(lengths, group, head_dim, page_size, normed, dtype, device):
    heads = 2 * group
    problem = Problem(lengths, heads, 2, head_dim, page_size, dtype, device)
    qkv = torch.randn(len(lengths), heads + 4, head_dim, device=device).to(dtype)
    gains = torch.randn(2, head_dim, device=device).to(dtype) if normed else (None, None)
    cos_sin, positions = angles_for(1000, head_dim, device), problem.lengths.long() - 1
    pages = problem.table.gather(1, positions.clamp(0)[:, None] // page_size)[:, 0]
    slots = (pages * page_size + positions % page_size).where(positions >= 0, -1)
    problem.caches.flatten(1, 2)[:, slots[slots >= 0]] = torch.nan
    rotated, expected = qkv.clone(), problem.caches.clone()
    norms = {"norm_offset": float(group % 2)}
    sp.rope_and_store_kv(rotated, positions, cos_sin, *expected, slots, *gains, 1e-2, **norms)

    given = Framed(qkv, 0, 8).view
    out = Framed(poison(len(lengths), heads, head_dim, dtype=dtype, device=device))
    sequences = problem.table, problem.lengths
    rope_and_attend(
        given, cos_sin, *problem.caches, *sequences, *gains, 1e-2, 0.2, out.view, **norms
    )
    assert torch.equal(given, qkv)
    torch.testing.assert_close(problem.caches, expected, equal_nan=True)
    exact = rotated[:, :heads].float(), *expected.float(), *sequences
    oracle = sp.paged_decode_attention(*(tensor.cpu() for tensor in exact), 0.2)
    assert_rounded(out.view.cpu(), oracle, row_slack=max(2 * torch.finfo(dtype).eps, 2e-5))
    out.assert_frame_intact()


def test_wild_pages_and_lengths_stay_in_bounds(dtype, device):
    caches = Framed(torch.zeros(2, 3, 16, 2, 64, dtype=dtype, device=device))
    table = torch.tensor([[-1, 3], [2**31 - 1, -(2**31)], [0, 1], [2, 2]], device=device).int()
    lengths = table.new_tensor([20, 3, 2**31 - 1, -7])
    qkv, out = (
        torch.ones(4, 8, 64, dtype=dtype, device=device),
        poison(4, 4, 64, dtype=dtype, device=device),
    )
    rope_and_attend(
        qkv, angles_for(4, 64, device), *caches.view, table, lengths, None, None, 0, 0, out
    )
    assert out[:, 0, 0].tolist() == [0, 0, 1 / 32, 0]
    assert caches.view.sum() == caches.view[:, 1, 15].sum() == 2 * 2 * 64
    caches.assert_frame_intact()


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("batch", [1, 40])
def test_a_chain_that_starts_early_equals_one_that_synchronises(batch):
    problem = Problem([200] * batch, 8, 2, 64, 16, torch.bfloat16, "cuda")
    first, last = (torch.randn(n, 512, device="cuda").bfloat16() / 23 for n in (768, 512))
    start, cos_sin = torch.randn(batch, 512, device="cuda").bfloat16(), angles_for(200, 64, "cuda")

    def chain(between):
        x, attended = start.clone(), torch.empty_like(problem.query)
        for _ in range(30):
            qkv = sp.fused_linear(x, first, None, start[0], constant_weight=True).view(
                batch, 12, 64
            )
            between()
            sequences = problem.table, problem.lengths
            rope_and_attend(qkv, cos_sin, *problem.caches, *sequences, None, None, 0, 1, attended)
            between()
            sp.fused_linear(attended.flatten(1), last, residual=x, constant_weight=True, out=x)
            between()
        return x

    expected = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        overlapped = chain(lambda: None)
    for _ in range(10):
        graph.replay()
        assert torch.equal(overlapped, expected)

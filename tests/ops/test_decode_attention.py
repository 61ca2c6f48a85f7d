import pytest
import torch

import sgl_prebuilt as sp
from support.numerics import Framed, assert_rounded, poison


class Problem:
    """Sequences scattered over shuffled pages. Every unused slot holds NaN."""

    def __init__(self, lengths, heads, kv_heads, head_dim, page_size, dtype, device):
        counts = [-(-length // page_size) for length in lengths]
        order = torch.randperm(sum(counts) + 1, device=device).int()
        self.query = (torch.randn(len(lengths), heads, head_dim, device=device) * 3).to(dtype)
        self.caches = poison(
            2, len(order), page_size, kv_heads, head_dim, dtype=dtype, device=device
        )
        self.table = order[-1].repeat(len(lengths), max(counts) + 1)
        self.lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
        self.dense = []
        for row, (length, pages) in enumerate(zip(lengths, order[:-1].split(counts), strict=True)):
            self.table[row, : len(pages)] = pages
            self.dense.append(torch.randn(2, length, kv_heads, head_dim, device=device).to(dtype))
            tokens = torch.arange(length, device=device)
            self.caches[:, pages[tokens // page_size], tokens % page_size] = self.dense[-1]

    def run(self, **options):
        return sp.paged_decode_attention(
            self.query, *self.caches, self.table, self.lengths, **options
        )

    def check(self, actual, scale=None):
        _, heads, head_dim = self.query.shape
        rows = []
        for query, dense in zip(self.query.double(), self.dense, strict=True):
            keys, values = dense.double().repeat_interleave(heads // dense.shape[2], 2)
            scores = (keys * query).sum(-1) * (head_dim**-0.5 if scale is None else scale)
            rows.append((scores.softmax(0)[..., None] * values).sum(0))
        # Tensor cores take the probabilities rounded to the inputs' type.
        assert_rounded(
            actual, torch.stack(rows), row_slack=max(torch.finfo(actual.dtype).eps, 2e-5)
        )


@pytest.mark.parametrize(
    ("heads", "kv_heads"), [(4, 4), (4, 2), (9, 3), (32, 8), (14, 2), (8, 1), (24, 2), (71, 1)]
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

"""Attention over a paged cache, and its oracle."""

import torch

import sgl_prebuilt as sp
from support.numerics import assert_rounded, poison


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

import pytest
import torch

import sgl_prebuilt as sp
from sgl_prebuilt.ops.norm.norm_step import norm_between_products
from support.numerics import Framed, assert_rounded, poison

PLAIN = [(sp.rmsnorm, 0), (sp.gemma_rmsnorm, 1)]
FUSED = [(sp.fused_add_rmsnorm, 0), (sp.gemma_fused_add_rmsnorm, 1)]
# Each variant, full and partly filled, and rows too wide for registers.
WIDTHS = [1, 16, 17, 128, 256, 576, 1024, 2048, 3584, 4096, 8192, 8200, 16384, 20001, 40000]


def oracle(x, weight, offset, eps):
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (weight.double() + offset)


def operands(rows, width, dtype, device):
    scales = torch.logspace(-2, 1, rows, device=device)[:, None]  # where eps matters, and where not
    x, residual = (torch.randn(2, rows, width, device=device) * scales).to(dtype)
    return x, residual, torch.randn(width, device=device).to(dtype)


@pytest.mark.parametrize(("op", "offset"), PLAIN)
def test_plain(op, offset, dtype, device):
    for width in WIDTHS:
        x, _, weight = operands(19, width, dtype, device)
        assert_rounded(op(x, weight, 1e-4), oracle(x, weight, offset, 1e-4))


@pytest.mark.parametrize("adds", [False, True])
def test_between_products(adds, dtype, device):
    for width in WIDTHS:
        x, out, weight = operands(5, width, dtype, device)
        expected = oracle(x, weight, 1, 1e-4) + out * adds
        norm_between_products(x, weight, 1.0, 1e-4, out, adds)
        assert_rounded(out, expected)


@pytest.mark.parametrize(("op", "offset"), FUSED)
def test_fused(op, offset, dtype, device):
    for width in WIDTHS:
        x, residual, weight = operands(19, width, dtype, device)
        total = x.double() + residual.double()
        assert op(x, residual, weight, 1e-4) is None
        assert_rounded(residual, total)
        assert_rounded(x, oracle(total, weight, offset, 1e-4))


@pytest.mark.parametrize(("offset", "padding"), [(0, 8), (0, 3), (1, 0), (4, 0), (8, 16)])
def test_views(offset, padding, dtype, device):
    x, residual, weight = operands(7, 256, dtype, device)
    source = Framed(x, offset, padding)
    out = Framed(poison(7, 256, dtype=dtype, device=device), offset, 2 * padding)
    assert sp.rmsnorm(source.view, Framed(weight, offset).view, out=out.view) is out.view
    assert_rounded(out.view, oracle(x, weight, 0, 1e-6))

    total = Framed(residual, offset, 2 * padding)
    sp.fused_add_rmsnorm(source.view, total.view, weight)
    assert_rounded(source.view, oracle(x.double() + residual.double(), weight, 0, 1e-6))
    for framed in (source, out, total):
        framed.assert_frame_intact()


def test_heads_of_a_fused_projection_in_place(dtype, device):
    qkv = torch.randn(9, 12, 128, device=device).to(dtype)
    before, weight = qkv.clone(), torch.randn(128, device=device).to(dtype)
    sp.rmsnorm(qkv[:, 8:10], weight, out=qkv[:, 8:10])
    assert_rounded(qkv[:, 8:10], oracle(before[:, 8:10], weight, 0, 1e-6))
    assert torch.equal(qkv[:, :8], before[:, :8]) and torch.equal(qkv[:, 10:], before[:, 10:])


@pytest.mark.parametrize("shape", [(64,), (2, 3, 64), (2, 1, 3, 2, 64)])
def test_any_rank(shape, device):
    x, weight = torch.randn(shape, device=device), torch.randn(64, device=device)
    assert_rounded(sp.rmsnorm(x, weight), oracle(x, weight, 0, 1e-6))


def test_pdl_changes_no_result(device):
    x, _, weight = operands(64, 4096, torch.bfloat16, device)
    results = [sp.rmsnorm(x, weight, enable_pdl=choice) for choice in (None, True, False)]
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_a_nan_stays_in_its_row(device):
    x, _, weight = operands(20, 128, torch.bfloat16, device)
    x[3, 5] = torch.nan
    assert sp.rmsnorm(x, weight).isnan().any(-1).nonzero().tolist() == [[3]]

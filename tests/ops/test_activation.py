import math

import pytest
import torch

import sgl_prebuilt as sp
from support.numerics import Framed, assert_rounded, poison

ORACLES = {
    "silu_and_mul": lambda x: x / (1 + (-x).exp()),
    "gelu_and_mul": lambda x: x / 2 * (1 + (x / math.sqrt(2)).erf()),
    "gelu_tanh_and_mul": lambda x: (
        x / 2 * (1 + ((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh())
    ),
}


def oracle(name, x):
    gate, up = x.double().chunk(2, -1)
    return ORACLES[name](gate) * up


@pytest.mark.parametrize("name", ORACLES)
def test_values(name, dtype, device):
    for rows, width in [(1, 1), (3, 16), (3, 17), (37, 768), (2, 8192), (5, 14336), (3, 9001)]:
        x = (torch.randn(rows, 2 * width, device=device) * (3 if width > 1 else 1)).to(dtype)
        assert_rounded(getattr(sp, name)(x), oracle(name, x))


@pytest.mark.parametrize("name", ORACLES)
def test_large_gates_do_not_overflow(name, device):
    x = torch.tensor([[-1e4, -200, -90, 90, 200, 1e4, 0, -0.0] + [2.0] * 8], device=device)
    assert_rounded(getattr(sp, name)(x), oracle(name, x))


@pytest.mark.parametrize(("offset", "padding"), [(0, 8), (0, 3), (1, 0), (4, 0), (8, 16)])
def test_views(offset, padding, dtype, device):
    x = torch.randn(7, 2 * 136, device=device).to(dtype)
    out = Framed(poison(7, 136, dtype=dtype, device=device), offset, 2 * padding)
    assert sp.silu_and_mul(Framed(x, offset, padding).view, out.view) is out.view
    assert_rounded(out.view, oracle("silu_and_mul", x))
    out.assert_frame_intact()


def test_rows_at_two_strides(dtype, device):
    x = torch.randn(4, 9, 128, device=device).to(dtype)[:, 2:7]
    assert_rounded(sp.silu_and_mul(x), oracle("silu_and_mul", x))


def test_wrong_widths(device):
    with pytest.raises(ValueError, match=r"silu_and_mul: .* input must be even, got 7"):
        sp.silu_and_mul(torch.ones(2, 7, device=device))
    with pytest.raises(ValueError, match=r"gelu_and_mul: .* out must be 4, got 8"):
        sp.gelu_and_mul(torch.ones(2, 8, device=device), torch.ones(2, 8, device=device))

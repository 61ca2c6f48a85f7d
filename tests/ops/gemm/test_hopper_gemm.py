"""Hopper's tiled product, with tilings that are drawn instead of chosen for speed."""

import random

import pytest
import torch

import sgl_prebuilt as sp
from sgl_prebuilt.ops.gemm import hopper_gemm, hopper_products
from sgl_prebuilt.ops.gemm.tiling import tilings
from support.fp8 import WEIGHT_FORMS, random_fp8
from support.numerics import Framed, assert_rounded, gated_halves, poison

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("seed", range(3))]
CASES = 40


@pytest.fixture
def draw(seed, request, monkeypatch):
    draw = random.Random(request.node.name)

    def any_tiling(sizes, multiprocessors):
        choices = list(tilings(sizes, multiprocessors))
        cluster = draw.choice(sorted({choice[2:] for choice in choices}))
        return draw.choice([choice for choice in choices if choice[2:] == cluster])

    monkeypatch.setattr(hopper_gemm, "choose_tiling", any_tiling)
    monkeypatch.setattr(hopper_products, "suits_hopper_linear", lambda *_: False)
    return draw


def sizes(draw):
    """Tokens, rows and width. Some have more tiles than the GPU has SMs."""
    return (int(most ** draw.random()) * step for most, step in ((3000, 1), (200, 16), (200, 16)))


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_16_bits_with_any_parts_fused(half, draw):
    for _ in range(CASES):
        tokens, rows, width = sizes(draw)
        x, weight, bias = (
            torch.randn(shape, device="cuda").to(half)
            for shape in ((tokens, width), (rows, width), rows)
        )
        weight /= width**0.5
        has_bias, gated, has_residual, in_place = (draw.random() < 0.5 for _ in range(4))
        scale, y = draw.choice([1.0, -0.7]), x.double() @ weight.double().T + bias * has_bias
        gelu = gated and tokens % 2 == 0
        if gated:
            y = gated_halves(y, gelu)
        out = Framed(poison(*y.shape, dtype=half, device="cuda"), 0, 8)
        residual = out.view.normal_() if in_place else torch.randn_like(y).to(half)
        expected = scale * y + residual * has_residual
        fused = {"gated": gated, "residual": residual if has_residual else None, "scale": scale}
        sp.fused_linear(x, weight, bias if has_bias else None, out=out.view, gelu=gelu, **fused)
        assert_rounded(out.view, expected, row_slack=2e-5)
        out.assert_frame_intact()


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_fp8_with_any_scales(half, draw):
    for _ in range(CASES):
        m, n, k = sizes(draw)
        forms = draw.choice(["tensor", "row", "group"]), draw.choice(WEIGHT_FORMS)
        a, of_a, exact_a = random_fp8(m, k, form=forms[0], device="cuda")
        b, of_b, exact_b = random_fp8(n, k, form=forms[1], device="cuda", deviation=k**-0.5)
        bias = torch.randn(n, device="cuda").to(half) if draw.random() < 0.5 else None
        of_b = of_b.T if forms[1] == "block" else of_b.flatten()
        if of_b.shape == (n, 1):  # which would be refused as ambiguous
            continue
        expected = exact_a @ exact_b.T + (0 if bias is None else bias)
        result = sp.fp8_scaled_mm(a, b.T, of_a, of_b, half, bias)
        assert_rounded(result, expected, row_slack=2**-9)

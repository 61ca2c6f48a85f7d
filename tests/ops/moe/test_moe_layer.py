import random

import pytest
import torch

import sgl_prebuilt as sp
from support.fp8 import WEIGHT_FORMS, random_fp8
from support.numerics import Framed, assert_rounded, gated_halves


def per_expert_loop(x, w1, w2, weights, ids, power=1):
    """Each term of the last sums is raised to `power`."""
    out = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(len(w1)):
        tokens, slots = (ids == expert).nonzero().unbind(1)
        gated = gated_halves(x[tokens].double() @ w1[expert].double().T)
        weighted = gated * weights[tokens, slots, None]
        out.index_add_(0, tokens, weighted**power @ w2[expert].double().T ** power)
    return out


def check(tokens, experts, top_k, hidden, intermediate, dtype, device, skew=False):
    x = torch.randn(tokens, hidden, device=device).to(dtype)
    w1 = (torch.randn(experts, 2 * intermediate, hidden, device=device) / hidden**0.5).to(dtype)
    w2 = (torch.randn(experts, hidden, intermediate, device=device) / intermediate**0.5).to(dtype)
    weights = Framed(torch.rand(tokens, top_k, device=device) / 2 + 0.5, 1, 3).view
    ids = Framed(torch.randint(-1, experts + 1, (tokens, top_k), device=device), 0, 1).view
    if skew:
        ids.copy_(ids.minimum(torch.randint_like(ids, experts)))
    # Three intermediate results are rounded to the dtype.
    slack = max(2 * torch.finfo(dtype).eps, 1e-5)
    assert_rounded(
        sp.fused_moe(x, w1, w2, weights, ids),
        per_expert_loop(x, w1, w2, weights, ids),
        row_slack=slack,
        typical=per_expert_loop(x, w1, w2, weights, ids, power=2).sqrt(),
    )


@pytest.mark.parametrize(
    "shape",
    [
        (1, 8, 2, 128, 64),
        (9, 200, 1, 72, 40),
        (60, 8, 4, 256, 96),
        (900, 2, 1, 136, 392),
        (300, 4, 2, 128, 128),
        (400, 3, 3, 328, 200),
        (260, 4, 2, 72, 136),
        (520, 2, 2, 136, 520),
        (480, 2, 2, 136, 1288),
        (7, 3, 3, 50, 35),
    ],
)
def test_values(shape, dtype, device):
    check(*shape, dtype, device)


@pytest.mark.parametrize(("top_k", "offset"), [(1, 0), (3, 0), (3, 1)])
def test_it_adds_to_its_own_output(top_k, offset, dtype, device):
    x, w1, w2, old = (
        (torch.randn(shape, device=device) / 8).to(dtype)
        for shape in ((40, 64), (4, 128, 64), (4, 64, 64), (40, 64))
    )
    weights = torch.rand(40, top_k, device=device)
    ids, out = torch.randint(4, (40, top_k), device=device), Framed(old, offset, 8)
    sp.fused_moe(x, w1, w2, weights, ids, out.view, residual=out.view, scale=-3.0)
    expected = old - 3 * per_expert_loop(x, w1, w2, weights, ids)
    assert_rounded(out.view, expected, row_slack=max(torch.finfo(dtype).eps, 1e-5))
    out.assert_frame_intact()


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("tokens", [1, 32, 2048, 8192])
def test_a_layer_of_qwen3_30b_a3b(tokens):
    check(tokens, 128, 8, 2048, 768, torch.bfloat16, "cuda")


@pytest.mark.parametrize("form", WEIGHT_FORMS)
@pytest.mark.parametrize(
    "shape",
    [
        (3, 8, 2, 272, 144),
        (17, 2, 1, 528, 40),
        (23, 2, 1, 144, 400),
        (60, 8, 4, 256, 96),
        (300, 4, 2, 144, 272),
        (200, 2, 2, 144, 528),
        (250, 2, 2, 80, 1296),
        (7, 3, 3, 150, 35),
    ],
)
@pytest.mark.parametrize("fp8_inputs", [False, True])
def test_fp8_weights(shape, form, fp8_inputs, dtype, device):
    tokens, experts, top_k, hidden, width = shape
    x = torch.randn(tokens, hidden, device=device).to(dtype)
    (w1, of_w1, exact_w1), (w2, of_w2, exact_w2) = (
        random_fp8(experts, rows, columns, form=form, device=device, deviation=columns**-0.5)
        for rows, columns in ((2 * width, hidden), (hidden, width))
    )
    weights = torch.rand(tokens, top_k, device=device) / 2 + 0.5
    ids = torch.randint(-1, experts + 1, (tokens, top_k), device=device)
    of_w2 = of_w2 if form == "block" else of_w2.squeeze((1, 2))
    options = {"w1_scale": of_w1, "w2_scale": of_w2, "fp8_inputs": fp8_inputs}
    result = sp.fused_moe(x, w1, w2, weights, ids, **options)
    expected = per_expert_loop(x, exact_w1, exact_w2, weights, ids)
    if fp8_inputs and tokens * top_k > 12 * experts:  # three factors are rounded to 4 bits
        assert (result - expected).norm() < 0.06 * expected.norm()
    else:
        assert_rounded(result, expected, row_slack=max(2 * torch.finfo(dtype).eps, 1e-5))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
def test_drawn_sizes_with_a_few_busy_experts(seed):
    """Blocks of every size then occur together, and tiles outnumber the SMs."""
    draw = random.Random(seed)
    for _ in range(8):
        tokens, experts, top_k = (int(most ** draw.random()) for most in (3000, 40, 5))
        hidden, intermediate = (8 * int(most ** draw.random()) for most in (200, 250))
        check(tokens, experts, top_k, hidden, intermediate, torch.bfloat16, "cuda", skew=True)

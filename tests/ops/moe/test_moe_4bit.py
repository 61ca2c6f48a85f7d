import math
import random

import pytest
import torch

import sgl_prebuilt as sp
from support.numerics import assert_rounded
from support.packed import FORMS, random_packed

GPT_OSS = {"gate_alpha": 1.702, "limit": 1.5, "up_offset": 1.0}


def check(tokens, experts, top_k, hidden, intermediate, form, like_gpt_oss, dtype, device):
    options = {"form": form, "dtype": dtype, "device": device}
    w1, exact1 = random_packed(experts, 2 * intermediate, hidden, **options)
    w2, exact2 = random_packed(experts, hidden, intermediate, **options)
    x = torch.randn(tokens, hidden, device=device).to(dtype)
    b1, b2 = (torch.randn(w.shape[:2], device=device).to(dtype) for w in (exact1, exact2))
    weights = torch.rand(tokens, top_k, device=device)
    ids = torch.randint(-1, experts + 1, (tokens, top_k), device=device).int()
    alpha, limit, offset = GPT_OSS.values() if like_gpt_oss else (1, math.inf, 0)
    expected = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(experts):
        gate, up = (x.double() @ exact1[expert].T + b1[expert] * like_gpt_oss).chunk(2, 1)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        own = (gate * (alpha * gate).sigmoid() * (up + offset)) @ exact2[expert].T
        expected += (weights * (ids == expert)).sum(1)[:, None] * (own + b2[expert] * like_gpt_oss)
    more = {"w1_bias": b1, "w2_bias": b2, **GPT_OSS} if like_gpt_oss else {}
    if tokens % 2:
        residual = torch.randn_like(x)
        expected = residual + 0.7 * expected
        more |= {"residual": residual, "scale": 0.7, "out": residual}
    result = sp.fused_moe_4bit(x, *w1, *w2, weights, ids, **more)
    assert_rounded(result, expected, row_slack=max(2 * torch.finfo(dtype).eps, 2e-5))


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", FORMS)
def test_drawn_layers(form, half, device):
    draw = random.Random(f"{form} {half}")
    for _ in range(10 if device == "cuda" else 2):
        tokens, experts, top_k = (int(most ** draw.random()) for most in (300, 40, 6))
        widths = (32 * int(24 ** draw.random()) for _ in range(2))
        check(tokens, experts, top_k, *widths, form, draw.random() < 0.5, half, device)


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("tokens", [1, 32, 700])
def test_a_layer_of_gpt_oss(tokens):
    check(tokens, 8, 4, 2880, 2880, "mxfp4-32", True, torch.bfloat16, "cuda")


def test_refusals():
    options = {"form": "int4-128", "dtype": torch.float32, "device": "cpu"}
    (w1, _), (w2, _) = random_packed(2, 64, 32, **options), random_packed(2, 32, 32, **options)
    x, weights, ids = torch.ones(3, 32), torch.ones(3, 2), torch.zeros(3, 4).int()
    with pytest.raises(ValueError, match="topk_ids must be contiguous"):
        sp.fused_moe_4bit(x, *w1, *w2, weights, ids[:, :2])
    with pytest.raises(ValueError, match="limit must be positive"):
        sp.fused_moe_4bit(x, *w1, *w2, weights, ids[:, :2].clone(), limit=0.0)

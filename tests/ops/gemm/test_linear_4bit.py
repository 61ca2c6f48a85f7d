import random

import pytest
import torch

import sgl_prebuilt as sp
from sgl_prebuilt.ops.gemm import packed_job
from sgl_prebuilt.ops.gemm.hopper_linear import LINEAR_ROWS
from sgl_prebuilt.ops.gemm.packed_tiling import PackedSizes, tiles
from support.numerics import Framed, assert_rounded, gated_halves, poison
from support.packed import FORMS, random_packed


def check(tokens, rows, width, form, dtype, device, draw, offset=0):
    weight, exact = random_packed(rows, width, form=form, dtype=dtype, device=device, short=True)
    x, bias, gains = (
        torch.randn(shape, device=device).to(dtype) for shape in ((tokens, width), rows, width)
    )
    has_bias, normed, gated, has_residual, constant = (draw.random() < 0.5 for _ in range(5))
    y = x.double()
    if normed:
        y = y * (y.square().mean(1, keepdim=True) + 1e-6).rsqrt() * gains
    y = y @ exact.T + bias * has_bias
    gelu = gated and draw.random() < 0.5
    if gated:
        y = gated_halves(y, gelu)
    out = Framed(poison(*y.shape, dtype=dtype, device=device), 0, 8)
    residual = out.view.normal_() if has_residual else None
    expected = -0.7 * y + (residual if has_residual else 0)
    if constant and device == "cuda":
        torch.cuda.synchronize()
    sp.fused_linear_4bit(
        *(Framed(x, offset, offset).view, *weight),
        *(bias if has_bias else None, gains if normed else None, 1e-6, gated, residual, -0.7),
        *(constant, out.view),
        gelu=gelu,
    )
    # The normalised input is rounded. That error does not shrink in a row of small results.
    largest = expected.abs().amax(1, keepdim=True)
    slack = 2 * torch.finfo(dtype).eps * normed * (4 / largest).clamp(min=1) + 2e-5
    assert_rounded(out.view, expected, row_slack=slack)
    out.assert_frame_intact()


@pytest.mark.parametrize("form", FORMS)
def test_drawn_shapes_with_any_parts_fused(form, dtype, device):
    draw = random.Random(f"{form} {dtype}")
    for _ in range(24 if device == "cuda" else 3):
        tokens, width = int(300 ** draw.random()), 32 * int(150 ** draw.random())
        rows = draw.choice((2, 16, 16)) * (32 + int(40 ** draw.random()))
        check(tokens, rows, width, form, dtype, device, draw)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [16, 32, 64, 128])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_each_of_hoppers_tiles(tokens, half, monkeypatch):
    draw = random.Random(f"{tokens} {half}")
    for tile in tiles(PackedSizes(rows=1, steps=8), tokens):
        monkeypatch.setattr(packed_job, "choose_tile", lambda *_, tile=tile: tile)
        shape = draw.randint(33, 300), 16 * draw.randint(1, 40), 32 * draw.randint(29, 100)
        check(*shape, draw.choice(FORMS), half, "cuda", draw)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [8, 16, 24, 32])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_each_of_hoppers_variants_for_a_few_tokens(tokens, half, monkeypatch):
    draw, most = random.Random(f"{tokens} {half}"), 8

    def choose(_, choices, __):
        own = [tile for tile, _ in choices if tile.rows == LINEAR_ROWS]
        assert 0 < len(own) <= most
        return own[next(places) % len(own)]

    places = iter(range(most))
    monkeypatch.setattr(packed_job, "choose_tile", choose)
    for _ in range(most):
        count = draw.randint(tokens - 7, tokens)
        shape = count, 16 * draw.randint(1, 40), 32 * draw.randint(29, 100)
        check(*shape, draw.choice(FORMS), half, "cuda", draw)


def test_a_misaligned_input_and_an_odd_width(dtype, device):
    check(3, 48, 256, "zeros-32", dtype, device, random.Random(0), offset=1)
    check(3, 48, 77, "int4-128", dtype, device, random.Random(1))


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("shape", [(28_672, 4096), (4096, 14_336), (5760, 2880)])
def test_real_layers(shape):
    for tokens, form in zip((1, 16, 32, 500, 2000), FORMS[1:], strict=True):
        check(tokens, *shape, form, torch.bfloat16, "cuda", random.Random(tokens))


@pytest.mark.parametrize("form", ["zeros-128", "zeros-32", "mxfp4-32"])
@pytest.mark.parametrize("tokens", [32, 160, 1056])
def test_each_weight_is_widened_exactly(form, tokens, dtype, device):
    weight, exact = random_packed(64, tokens, form=form, dtype=dtype, device=device)
    assert torch.equal(weight.dequantise().double(), exact)
    identity = torch.eye(tokens, dtype=dtype, device=device)
    assert torch.equal(sp.fused_linear_4bit(identity, *weight).double(), exact.T)


@pytest.mark.parametrize("tokens", [8, 256])
def test_mxfp4_with_small_and_large_exponents(tokens, device):
    blocks = torch.randint(256, (128, 8, 16), dtype=torch.uint8, device=device)
    exponents = torch.randint(28, 155, (128, 8), device=device)
    weight = sp.pack_mxfp4(blocks, exponents, torch.bfloat16)
    identity = torch.eye(tokens, 256, dtype=torch.bfloat16, device=device)
    assert torch.equal(sp.fused_linear_4bit(identity, *weight), weight.dequantise().T[:tokens])


def test_packing_refuses_what_it_could_not_represent():
    codes, scales = torch.zeros(4, 64, dtype=torch.int32), torch.ones(4, 2)
    for message, given, size in (
        ("codes must be from 0 to 15", (codes - 8, scales), 32),
        ("zeros must be from 0 to 16", (codes, scales, scales.int() + 16), 32),
        (r"scales must have shape \[4, 1\]", (codes, scales), 64),
        ("multiple of 32", (codes, scales), 48),
    ):
        with pytest.raises(ValueError, match=message):
            sp.pack_int4(*given, group_size=size)
    with pytest.raises(TypeError, match="zeros must be a matrix of integers"):
        sp.pack_int4(codes, scales, scales, group_size=32)
    for exponent, dtype, message in (
        (255, torch.float32, "from 0 to 254"),
        (142, torch.float16, "too large for torch.float16"),
        (155, torch.bfloat16, "too large for torch.bfloat16"),
    ):
        with pytest.raises(ValueError, match=message):
            sp.pack_mxfp4(codes.byte().view(4, 4, 16), torch.full((4, 4), exponent), dtype)


def test_a_weight_must_fit_the_input():
    weight, _ = random_packed(8, 64, form="zeros-32", dtype=torch.float32, device="cpu")
    with pytest.raises(ValueError, match="weight has 64 columns, but its input has 48"):
        sp.fused_linear_4bit(torch.ones(1, 48), *weight)
    with pytest.raises(ValueError, match="a row of weight must have 64 bytes and 3 scales"):
        sp.fused_linear_4bit(torch.ones(1, 96), *weight._replace(width=96))
    with pytest.raises(TypeError, match="weight_scales"):
        sp.fused_linear_4bit(torch.ones(1, 64).half(), *weight)
    with pytest.raises(ValueError, match="zero points of weight must be for int4"):
        sp.fused_linear_4bit(torch.ones(1, 64), *weight._replace(is_mxfp4=True))


def test_scales_and_zero_points_of_one_group_may_have_any_strides():
    codes, scales = torch.randint(16, (8, 32)), torch.rand(1, 8).T
    weight = sp.pack_int4(codes, scales, codes[:, :1].clone(), group_size=32)
    assert torch.equal(
        sp.fused_linear_4bit(torch.eye(32), *weight).T, (codes - codes[:, :1]) * scales
    )

import pytest
import torch

import sgl_prebuilt as sp
from support.fp8 import WEIGHT_FORMS, framed_fp8, random_fp8
from support.numerics import Framed, assert_rounded, gated_halves, poison

SHAPES = [(1, 16, 8), (1, 2048, 2048), (3, 50, 576), (8, 136, 5000), (19, 34, 64), (2, 6, 17)]
# On Hopper these take each number of tokens that a block may have, and each split of the columns.
SHAPES += [(26, 130, 1032), (41, 70, 2056), (50, 66, 4104), (4, 13_000, 640)]
SHAPES += [
    (9, 16, 8),
    (16, 208, 328),
    (17, 144, 576),
    (33, 80, 5000),
    (64, 8208, 72),
    (130, 48, 64),
]


def operands(tokens, rows, width, dtype, device):
    x = (
        torch.randn(tokens, width, device=device)
        * torch.logspace(-1, 1, tokens, device=device)[:, None]
    )
    weight = torch.randn(rows, width, device=device) / width**0.5
    return [
        t.to(dtype)
        for t in (x, weight, torch.randn(rows, device=device), torch.randn(width, device=device))
    ]


@pytest.mark.parametrize("constant", [False, True])
def test_the_product_alone(constant, dtype, device):
    for shape in SHAPES:
        x, weight, _, _ = operands(*shape, dtype, device)
        if device == "cuda":
            torch.cuda.synchronize()
        assert_rounded(
            sp.fused_linear(x, weight, constant_weight=constant), x.double() @ weight.double().T
        )


@pytest.mark.parametrize(("gated", "gelu"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("offset", "padding"), [(0, 8), (1, 3)])
def test_everything_fused_in_place(offset, padding, normed, gated, gelu, dtype, device):
    for shape in SHAPES:
        x, weight, bias, gains = operands(*shape, dtype, device)
        y = x.double()
        if normed:
            y = y / (y.square().mean(1, keepdim=True) + 1e-3).sqrt() * gains
        y = y @ weight.double().T + bias
        if gated:
            y = gated_halves(y, gelu)
        residual = Framed(torch.randn_like(y).to(dtype), offset, padding)
        expected = residual.view + 0.7 * y
        views = [Framed(tensor, offset, padding).view for tensor in (x, weight, bias, gains)]
        sp.fused_linear(
            *views[:3],
            views[3] if normed else None,
            1e-3,
            gated,
            residual.view,
            0.7,
            out=residual.view,
            gelu=gelu,
        )
        # A normalised input is rounded to the dtype on its way to the tensor cores.
        slack = max(2 * torch.finfo(dtype).eps * normed, 2e-5)
        assert_rounded(residual.view, expected, row_slack=slack)
        residual.assert_frame_intact()


def test_gelu_needs_a_gate():
    with pytest.raises(ValueError, match="needs gated=True"):
        sp.fused_linear(torch.ones(1, 8), torch.ones(2, 8), gelu=True)


FP8_SHAPES = [(1, 16, 16), (2, 6, 17), (5, 200, 72), (8, 288, 4112), (16, 272, 2048), (3, 64, 9216)]
FP8_SHAPES += [(20, 130, 1040), (32, 256, 4096), (41, 96, 2064), (64, 320, 1024), (70, 9600, 144)]


@pytest.mark.parametrize("form", WEIGHT_FORMS)
@pytest.mark.parametrize(("fused", "offset"), [(False, 0), (True, 0), (True, 1)])
def test_fp8_weights(form, fused, offset, dtype, device):
    for tokens, rows, width in FP8_SHAPES:
        x, _, bias, gains = operands(tokens, rows, width, dtype, device)
        weight, scales, exact = random_fp8(
            rows, width, form=form, device=device, deviation=width**-0.5
        )
        weight = framed_fp8(weight, offset, 16)
        if not fused:
            result = sp.fused_linear(
                x, weight, weight_scale=scales if form == "block" else scales.squeeze()
            )
            assert_rounded(result, x.double() @ exact.T)
            continue
        y = x.double() / (x.double().square().mean(1, keepdim=True) + 1e-3).sqrt() * gains
        gated = gated_halves(y @ exact.T + bias)
        residual = torch.randn_like(gated).to(dtype)
        result = sp.fused_linear(x, weight, bias, gains, 1e-3, True, residual, weight_scale=scales)
        slack = max(2 * torch.finfo(dtype).eps, 2e-5)
        assert_rounded(result, residual + gated, row_slack=slack)


@pytest.mark.parametrize("form", ["row", "block"])
@pytest.mark.parametrize(
    ("fused", "half"), [(False, torch.float16), (False, torch.bfloat16), (True, torch.bfloat16)]
)
def test_fp8_inputs(form, fused, half, device):
    """Each token is FP8 values times a power of two, so it is the same whether rounded or not."""
    for tokens, rows, width in [*FP8_SHAPES, (12, 64, 9216), (9, 64, 17408), (130, 64, 256)]:
        x = random_fp8(tokens, width, form="row", device=device)[0].float()
        x[:, 3] = 448
        x = (x * 2.0 ** torch.randint(-9, -4, (tokens, 1), device=device)).to(half)
        weight, scales, exact = random_fp8(
            rows, width, form=form, device=device, deviation=width**-0.5
        )
        options, y = {"weight_scale": scales, "fp8_inputs": True}, x.double()
        if not fused:
            assert_rounded(sp.fused_linear(x, weight, **options), y @ exact.T, row_slack=2**-9)
            continue
        gains = (torch.randint(2, (width,), device=device) * 4 - 2).to(half)
        bias, residual = torch.randn(rows, device=device).to(half), x.new_ones(tokens, rows // 2)
        y = y / (y.square().mean(1, keepdim=True) + 1e-3).sqrt() * gains
        gated = gated_halves(y @ exact.T + bias)
        result = sp.fused_linear(x, weight, bias, gains, 1e-3, True, residual, **options)
        assert_rounded(result, 1 + gated, row_slack=2**-6)


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("tokens", [1, 32, 64])
def test_fp8_blocks_with_over_32_steps_each(tokens):
    weight, scales, exact = random_fp8(9000, 9216, form="block", device="cuda")
    x = torch.randn(tokens, 9216, device="cuda").bfloat16()
    assert_rounded(sp.fused_linear(x, weight, weight_scale=scales), x.double() @ exact.T)


def test_every_fp8_value_is_widened_exactly(dtype, device):
    weight = torch.arange(256, device=device).to(torch.uint8).view(torch.float8_e4m3fn)
    x = torch.eye(1, 16, dtype=dtype, device=device)
    result = sp.fused_linear(x, weight[:, None].repeat(1, 16), weight_scale=x.new_ones(()).float())
    torch.testing.assert_close(result[0].float(), weight.float(), rtol=0, atol=0, equal_nan=True)


def test_fp8_weights_and_scales_go_together():
    x, (weight, scales, _) = torch.ones(1, 256), random_fp8(4, 256, form="row", device="cpu")
    for given, scale in ((weight, None), (weight.float(), scales)):
        with pytest.raises(TypeError, match="weight_scale must be given if, and only if"):
            sp.fused_linear(x, given, weight_scale=scale)
    with pytest.raises(ValueError, match=r"\[4, 1\] or \[1, 2\], got \[4, 2\]"):
        sp.fused_linear(x, weight, weight_scale=scales.repeat(1, 2))


def test_into_takes_the_arguments_that_it_had_before_weight_scale():
    x, out = torch.ones(1, 8), torch.zeros(1, 1)
    torch.ops.sgl_prebuilt.fused_linear.into(x, x, None, None, 0.0, False, None, 1.0, False, out)
    assert out.item() == 8


def test_a_large_fp16_input_does_not_overflow_in_the_norm(device):
    x, weight = torch.full((1, 64), 6e4, device=device).half(), torch.eye(64, device=device).half()
    assert sp.fused_linear(x, weight, None, weight[0] * 0 + 30).unique().tolist() == [30]


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("tokens", [1, 32])
def test_weights_that_the_kernel_before_is_writing(tokens):
    """Without `constant_weight`, nothing is read early, though the product may start."""
    source, gains = (
        torch.randn(16_384, 2048, device="cuda").bfloat16(),
        torch.ones(2048, device="cuda").bfloat16(),
    )
    written, out = torch.empty_like(source), poison(tokens, 64, dtype=torch.bfloat16, device="cuda")
    expected = sp.fused_linear(source[:tokens], sp.rmsnorm(source, gains)[-64:])

    def write_then_multiply():
        written.zero_()
        sp.rmsnorm(source, gains, out=written)
        sp.fused_linear(source[:tokens], written[-64:], out=out)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        write_then_multiply()
    for _ in range(20):
        graph.replay()
        assert torch.equal(out, expected)


def test_an_odd_number_of_gated_rows():
    with pytest.raises(
        ValueError, match="a gate and an up row for each of the 2 columns of out, got 5"
    ):
        sp.fused_linear(torch.ones(1, 8), torch.ones(5, 8), gated=True)

import pytest
import torch

import sgl_prebuilt as sp
from support.numerics import Framed, assert_rounded, poison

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


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("offset", "padding"), [(0, 8), (1, 3)])
def test_everything_fused_in_place(offset, padding, normed, gated, dtype, device):
    for shape in SHAPES:
        x, weight, bias, gains = operands(*shape, dtype, device)
        y = x.double()
        if normed:
            y = y / (y.square().mean(1, keepdim=True) + 1e-3).sqrt() * gains
        y = y @ weight.double().T + bias
        if gated:
            gate, up = y.chunk(2, 1)
            y = gate * gate.sigmoid() * up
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
        )
        # A normalised input is rounded to the dtype on its way to the tensor cores.
        slack = max(2 * torch.finfo(dtype).eps * normed, 2e-5)
        assert_rounded(residual.view, expected, row_slack=slack)
        residual.assert_frame_intact()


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

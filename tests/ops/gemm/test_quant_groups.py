import pytest
import torch

import sgl_prebuilt as sp
from support.fp8 import FP8
from support.numerics import Framed, assert_rounded, gated_halves, poison

CASES = [(128, 128), (7168, 128), (960, 128), (96, 16), (17, 5), (1200, 600), (72, 24), (8, 999)]


def quantise(x, width, size, offset=0, padding=0, by_column=False, limit=448, **options):
    stored = Framed(x.new_zeros((len(x), width), dtype=torch.uint8), offset, padding)
    scales = poison(len(x), -(-width // size), dtype=torch.float32, device=x.device)
    scales = scales.T.contiguous().T if by_column else scales
    given = Framed(x, offset, padding).view
    sp.sgl_per_token_group_quant_8bit(
        given, stored.view.view(FP8), scales, size, 1e-10, -limit, limit, **options
    )
    stored.assert_frame_intact()
    return stored.view.view(FP8), scales


def check(quantised, scales, exact, size, limit=448, round_up=False):
    for group, values in enumerate(exact.split(size, 1)):
        scale = values.abs().amax(1, keepdim=True).clamp(min=1e-10) / limit
        scale = scale.log2().ceil().exp2() if round_up else scale
        assert_rounded(scales[:, group, None], scale)
        assert_rounded(quantised[:, group * size :][:, :size], values / scale)


@pytest.mark.parametrize("layout", [(0, 0, False), (0, 8, True), (1, 3, False)])
def test_values(layout, dtype, device):
    for width, size in CASES:
        x = torch.randn(5, width, device=device) * torch.logspace(-3, 3, width, device=device)
        x = x.to(dtype)
        x[2] = 0
        check(*quantise(x, width, size, *layout), x.double(), size)


def test_silu_and_mul_joins_it(dtype, device):
    for width, size in CASES:
        x = torch.randn(5, 2 * width, device=device).to(dtype)
        check(*quantise(x, width, size, fuse_silu_and_mul=True), gated_halves(x.double()), size)


def test_powers_of_two_and_a_narrower_range(device):
    x = torch.randn(9, 256, device=device)
    x[0, 0] = 448 * 4  # its scale is a power of two already
    check(*quantise(x, 256, 128, scale_ue8m0=True), x.double(), 128, round_up=True)
    check(*quantise(x, 256, 128, limit=240), x.double(), 128, limit=240)


def test_a_nan_stays_where_it_is(device):
    quantised, _ = quantise(torch.tensor([[torch.nan, 2, -1]], device=device), 3, 3)
    assert quantised.float().nan_to_num(5).tolist() == [[5, 448, -224]]


def test_refusals():
    x = torch.ones(2, 16)
    for options, message in (
        ({"masked_m": torch.ones(1).int()}, "masked_m is not supported"),
        ({"fuse_silu_and_mul": True}, "input twice as many"),
        ({"limit": 57_344}, "within FP8's range"),
    ):
        with pytest.raises(ValueError, match=message):
            quantise(x, 16, 8, **options)

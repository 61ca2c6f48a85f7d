import pytest
import torch

import sgl_prebuilt as sp
from support.numerics import Framed, assert_rounded


@pytest.mark.parametrize(("normed", "added"), [(False, 1.0), (True, 0.0), (True, 1.0)])
@pytest.mark.parametrize(
    ("head_dim", "offset"), [(64, 0), (128, 0), (80, 0), (18, 0), (256, 0), (64, 1)]
)
def test_values_and_wild_indices(head_dim, offset, normed, added, dtype, device):
    original = torch.randn(6, 9 + 2 * 3, head_dim, device=device).to(dtype)
    qkv, caches = (
        Framed(original, offset, 8),
        Framed(original.new_zeros(2, 4, 5, 3, head_dim), offset),
    )
    gains = torch.randn(2, head_dim, device=device).to(dtype) if normed else (None, None)
    angles = torch.rand(11, head_dim // 2, device=device) * 6.28
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    positions = torch.tensor([3, 10, 0, 7, -1, 11], device=device)
    slots = torch.tensor([19, -1, 20, 0, 7, 12], dtype=torch.int32, device=device)
    sp.rope_and_store_kv(
        qkv.view, positions, cos_sin, *caches.view, slots, *gains, 1e-2, norm_offset=added
    )

    turns = torch.complex(*cos_sin.double().chunk(2, 1))[positions.clamp(0, 10), None]
    turns[4:] = 1
    for heads, gain in zip((slice(0, 9), slice(9, 12)), gains, strict=True):
        x = original[:, heads].double()
        if normed:
            x = x / (x.square().mean(-1, keepdim=True) + 1e-2).sqrt() * (gain.double() + added)
        rotated = torch.complex(*x.chunk(2, -1)) * turns
        assert_rounded(qkv.view[:, heads], torch.cat([rotated.real, rotated.imag], -1))
    assert torch.equal(qkv.view[:, 12:], original[:, 12:])
    expected = torch.zeros_like(caches.view).flatten(1, 2)
    expected[:, [19, 0, 7, 12]] = torch.stack(qkv.view[[0, 3, 4, 5], 9:].chunk(2, 1))
    assert torch.equal(caches.view.flatten(1, 2), expected)
    qkv.assert_frame_intact()
    caches.assert_frame_intact()

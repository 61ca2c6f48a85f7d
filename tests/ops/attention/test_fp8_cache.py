"""Each op that writes or reads a KV cache, with one in FP8."""

import random
from itertools import accumulate

import pytest
import torch

import sgl_prebuilt as sp
from sgl_prebuilt.ops.attention.decode_step import rope_and_attend
from support.fp8 import FP8
from support.windowed import check, draw_case

SCALES = {"k_scale": 0.03, "v_scale": 0.007}


def rounded(values, scale):
    return (
        (values.float() / values.new_tensor([scale], dtype=torch.float32)).clamp(-448, 448).to(FP8)
    )


def cases(seed, dtype, device, most_new=1):
    """Some values are too large for their scale."""
    draw = random.Random(f"fp8 {seed} {dtype}")
    for _ in range(10 if device == "cuda" else 2):
        problem, new, options = draw_case(draw, dtype, device, most_new)
        unrounded = problem.dense
        problem.caches = list(map(rounded, problem.caches, SCALES.values()))
        problem.dense = [
            [rounded(*pair).double() * pair[1] for pair in zip(own, SCALES.values(), strict=True)]
            for own in unrounded
        ]
        yield problem, new, options, unrounded


@pytest.mark.parametrize("seed", range(3))
def test_decoding(seed, dtype, device):
    for problem, new, options, _ in cases(seed, dtype, device):
        check(problem.run(**options, **SCALES), problem.query, problem, new, options)


@pytest.mark.parametrize("most_new", [6, 60, 600])
def test_prefill(most_new, dtype, device):
    for problem, new, options, _ in cases(most_new, dtype, device, most_new):
        query = (3 * torch.randn(sum(new), *problem.query.shape[1:], device=device)).to(dtype)
        paged = *problem.caches, problem.table, problem.lengths
        starts = problem.lengths.new_tensor([0, *accumulate(new)])
        result = sp.paged_prefill_attention(query, *paged, starts, **options, **SCALES)
        check(result, query, problem, new, options)


@pytest.mark.parametrize("seed", range(2))
def test_a_decode_step_stores_its_token_and_sees_it_as_stored(seed, dtype, device):
    for problem, new, options, unrounded in cases(seed, dtype, device):
        last, size = problem.lengths.long() - 1, problem.caches[0].shape[1]
        where = problem.table.gather(1, last[:, None] // size)[:, 0].long(), last % size
        bits = [cache.view(torch.uint8) for cache in problem.caches]
        expected = [own[where] for own in bits]
        for own in bits:
            own[where] = 0x7F
        tokens = torch.stack([dense[:, -1].flatten(0, 1) for dense in unrounded])
        qkv, out = torch.cat([problem.query, tokens], 1), torch.empty_like(problem.query)
        unturned = (
            torch.eye(2, device=device)[0].repeat_interleave(out.shape[2] // 2).repeat(4000, 1)
        )
        given = qkv, unturned, *problem.caches, problem.table, problem.lengths, None, None, 0.0
        if device == "cuda":
            torch.cuda.synchronize()
        rope_and_attend(*given, out.shape[2] ** -0.5, out, **options, **SCALES)
        check(out, problem.query, problem, new, options)
        assert all(torch.equal(own[where], each) for own, each in zip(bits, expected, strict=True))


@pytest.mark.parametrize("head_dim", [6, 128, 256])
def test_storing_rounds_saturates_and_keeps_nan(head_dim, dtype, device):
    qkv, slots = (
        torch.randn(9, 7, head_dim, device=device).to(dtype),
        torch.randperm(12)[:9].to(device),
    )
    qkv[0, 5:, :2] = qkv.new_tensor([torch.nan, -torch.inf])
    plain, fused = torch.zeros(2, 2, 3, 4, 2, head_dim, device=device).to(FP8)
    angles = torch.randn(12, head_dim, device=device)
    sp.rope_and_store_kv(qkv, slots, angles, *fused, slots, **SCALES)
    sp.store_kv(qkv[:, 3:5], qkv[:, 5:], *plain, slots, **SCALES)
    expected = torch.zeros_like(plain, dtype=torch.float32)
    for own, given, scale in zip(expected, qkv[:, 3:].chunk(2, 1), SCALES.values(), strict=True):
        own.flatten(0, 1)[slots] = rounded(given, scale).float()
    for caches in (plain, fused):
        torch.testing.assert_close(caches.float(), expected, rtol=0, atol=0, equal_nan=True)


def test_scales_need_an_fp8_cache_and_must_be_positive():
    token, slots = torch.ones(1, 1, 16), torch.zeros(1).int()
    for dtype, scale in ((torch.float32, 2.0), (FP8, 0.0), (FP8, -1.0), (FP8, torch.nan)):
        with pytest.raises(ValueError, match="v_scale must be from"):
            sp.store_kv(token, token, *torch.ones(2, 1, 1, 1, 16).to(dtype), slots, v_scale=scale)

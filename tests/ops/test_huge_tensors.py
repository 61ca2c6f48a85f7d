"""More than 2**31 elements: the last rows must be right."""

import pytest
import torch

import sgl_prebuilt as sp

pytestmark = pytest.mark.gpu
ROWS = 2**31 // 4096 + 64


def zeros_then_random(*shape):
    tensor = torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
    tensor[-3:].normal_()
    return tensor


def test_norms():
    x, weight = zeros_then_random(ROWS, 4096), torch.randn(4096, device="cuda").bfloat16()
    expected = sp.rmsnorm(x[-3:].clone(), weight)
    assert torch.equal(sp.rmsnorm(x, weight)[-3:], expected)
    sp.fused_add_rmsnorm(x, torch.zeros_like(x), weight)
    assert torch.equal(x[-3:], expected)


def test_activation():
    x = zeros_then_random(ROWS, 2 * 4096)
    assert torch.equal(sp.silu_and_mul(x)[-3:], sp.silu_and_mul(x[-3:].clone()))


def test_moe_activation_sum_and_quantisation():
    x = zeros_then_random(ROWS, 2 * 4096)
    tail = x[-3:].clone()
    assert torch.equal(sp.moe_silu_and_mul(x)[-3:], sp.moe_silu_and_mul(tail))
    sums = torch.empty_like(x[:, :4096])
    sp.moe_sum(x.view(ROWS, 2, 4096), sums)
    assert torch.equal(sums[-3:], tail[:, :4096] + tail[:, 4096:])
    quantised, scales = torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(ROWS).float()
    sp.sgl_per_token_quant_fp8(x, quantised, scales)
    torch.testing.assert_close(
        quantised[-3:].float() * scales[-3:, None], tail.float(), rtol=0.07, atol=1e-4
    )


def test_adaln():
    x, modulation = (
        zeros_then_random(ROWS, 4096)[None],
        torch.randn(1, 4096, device="cuda").bfloat16(),
    )
    expected = sp.layernorm_modulate(x[:, -3:].clone(), modulation, modulation, 1e-6)
    assert torch.equal(sp.layernorm_modulate(x, modulation, modulation, 1e-6)[:, -3:], expected)


def test_expert_weights():
    w1, w2 = zeros_then_random(2060, 1024, 1024), zeros_then_random(2060, 1024, 512)
    x, ids = torch.randn(3, 1024, device="cuda").bfloat16(), torch.arange(3, device="cuda")[:, None]
    expected = sp.fused_moe(x, w1[-3:].clone(), w2[-3:].clone(), x[:, :1], ids)
    assert torch.equal(sp.fused_moe(x, w1, w2, x[:, :1], ids + 2057), expected)


def test_rotary():
    query, cache = zeros_then_random(ROWS, 4096), torch.randn(ROWS, 128, device="cuda")
    positions, tail = torch.arange(ROWS, device="cuda"), query[-3:].clone()
    sp.rotary_embedding(positions, query, None, 128, cache)
    sp.rotary_embedding(positions[-3:], tail, None, 128, cache)
    assert torch.equal(query[-3:], tail)


def test_kv_pool():
    pages = 2**31 // (16 * 8 * 128) + 8
    pool = torch.zeros(2, pages, 16, 8, 128, dtype=torch.bfloat16, device="cuda")
    tokens = torch.randn(2, 32, 8, 128, device="cuda").bfloat16()
    sp.store_kv(*tokens, *pool, torch.arange(16 * pages - 32, 16 * pages, device="cuda").int())
    assert torch.equal(pool[:, -2:].flatten(1, 2), tokens)

    query = torch.randn(1, 32, 128, device="cuda").bfloat16()
    table, length = torch.tensor([[0, 1]]).int().cuda(), torch.tensor([32]).int().cuda()
    expected = sp.paged_decode_attention(query, *tokens.unflatten(1, (2, 16)), table, length)
    assert torch.equal(sp.paged_decode_attention(query, *pool, table + pages - 2, length), expected)

    qkv, angles = (
        torch.randn(32, 48, 128, device="cuda").bfloat16(),
        torch.randn(1, 128, device="cuda"),
    )
    slots = torch.arange(16 * pages - 32, 16 * pages, device="cuda")
    sp.rope_and_store_kv(qkv, slots * 0, angles, *pool, slots)
    assert torch.equal(pool[0, -2:].flatten(0, 1), qkv[:, 32:40])
    others = length, torch.tensor([0, 32]).int().cuda()
    expected = sp.paged_prefill_attention(qkv[:, :32], *pool[:, -2:].clone(), table, *others)
    assert torch.equal(
        sp.paged_prefill_attention(qkv[:, :32], *pool, table + pages - 2, *others), expected
    )


def test_linear():
    weight, x = zeros_then_random(ROWS, 4096), torch.randn(2, 4096, device="cuda").bfloat16()
    assert torch.equal(sp.fused_linear(x, weight)[:, -3:], sp.fused_linear(x, weight[-3:].clone()))


def test_sampling():
    rows = 2**31 // 131_072 + 8
    logits, zeros = zeros_then_random(rows, 131_072), torch.zeros(rows, device="cuda")
    tokens = sp.sample(logits, zeros, zeros.long(), zeros.long())
    assert tokens[-3:].tolist() == logits[-3:].cpu().argmax(-1).tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_more_tokens_than_a_grid_has_blocks_in_y(dtype):
    x, weight = (
        torch.randn(528_008, 64, device="cuda").to(dtype),
        torch.randn(24, 64).cuda().to(dtype),
    )
    parts = [sp.fused_linear(part, weight, norm_weight=weight[0]) for part in x.split(200_000)]
    assert torch.equal(sp.fused_linear(x, weight, norm_weight=weight[0]), torch.cat(parts))


def test_a_token_that_is_wider_than_a_grid_has_blocks_in_y():
    x = torch.randn(1, 2, 2**25 + 1, device="cuda")
    sums = torch.empty_like(x[:, 0])
    sp.moe_sum(x, sums)
    assert torch.equal(sums, x.sum(1))

    heads, first = 2**25 + 1, torch.zeros(1, dtype=torch.int64, device="cuda")
    tokens, pool = torch.randn(2, 1, heads, 2).cuda(), torch.zeros(2, 1, 1, heads, 2).cuda()
    sp.store_kv(*tokens, *pool, first)
    assert torch.equal(pool[:, 0], tokens)

    quarter_turn = torch.tensor([[0.0, 1.0]], device="cuda")
    turned = torch.stack([-tokens[0, ..., 1], tokens[0, ..., 0]], -1)
    qkv = torch.cat([tokens[0], tokens[1, :, :2]], 1)
    sp.rope_and_store_kv(qkv, first, quarter_turn, *torch.zeros(2, 1, 1, 1, 2).cuda(), first)
    assert torch.equal(qkv[:, :heads], turned)
    sp.rotary_embedding(first, tokens[0], None, 2, quarter_turn)
    assert torch.equal(tokens[0], turned)

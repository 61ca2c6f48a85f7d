"""Which kernels a product with weights of four bits launches."""

import random

import pytest
import torch

import sgl_prebuilt as sp
from support.launched import empty, kernels
from support.targets import skip_unless_built_for

pytestmark = pytest.mark.fake_driver


def packed(*leading, width, dtype=torch.bfloat16):
    *stack, rows = leading
    scales = empty(*stack, -(-width // 64), rows, dtype=dtype)
    return (
        empty(*leading, -(-width // 128) * 64, dtype=torch.uint8),
        scales,
        scales,
        width,
        64,
        False,
    )


def linear(tokens, rows=256, width=512, dtype=torch.bfloat16):
    x, out = empty(tokens, width, dtype=dtype), empty(tokens, rows, dtype=dtype)
    weight = packed(rows, width=width, dtype=dtype)
    sp.fused_linear_4bit(x, *weight, constant_weight=tokens % 2 == 0, out=out)


def moe(tokens, dtype=torch.bfloat16):
    x, routes = empty(tokens, 64, dtype=dtype), (torch.float32, torch.int32)
    weights = *packed(32, 64, width=64, dtype=dtype), *packed(32, 64, width=32, dtype=dtype)
    sp.fused_moe_4bit(x, *weights, *(empty(tokens, 4, dtype=each) for each in routes), out=x)


def test_hopper_reads_packed_weights_for_few_tokens_and_unpacks_them_for_many(driver):
    draw = random.Random(0)
    for _ in range(100):
        tokens = int(1024 ** draw.random())
        linear(tokens, 8 * int(4000 ** draw.random()), 32 * int(500 ** draw.random()))
        (kernel,) = kernels(driver)
        assert kernel == "hopper_packed_gemm" or (kernel == "hopper_linear" and tokens <= 64)
    linear(1, 4096, 4096), linear(64, 28_672, 4096)
    assert kernels(driver) == ["hopper_linear", "hopper_packed_gemm"]
    linear(1, rows=250), linear(2000), linear(1, dtype=torch.float32)
    unpacking = ["unpack_weights", "hopper_gemm", "unpack_weights", "linear"]
    assert kernels(driver) == ["packed_linear", *unpacking]


def test_other_gpus_always_read_packed_weights(driver):
    skip_unless_built_for(80)
    driver.capabilities = [80]
    linear(1), linear(2000), moe(2)
    assert kernels(driver) == ["packed_linear"] * 4 + ["moe_sum"]


def test_only_many_pairs_are_sorted(driver):
    moe(2)
    assert kernels(driver) == ["hopper_packed_gemm", "hopper_packed_gemm", "moe_sum"]
    moe(100)
    assert kernels(driver)[-4].startswith("moe_")
    with pytest.raises(sp.UnsupportedError, match="needs bf16 or fp16"):
        moe(2, torch.float32)

"""Which calls get Hopper's own kernels."""

import itertools
from contextlib import nullcontext

import pytest
import torch

import sgl_prebuilt as sp
from support.fake_tensors import on_gpu
from support.launched import empty, kernels
from support.targets import skip_unless_built_for

pytestmark = pytest.mark.fake_driver


def hopper_launches(driver):
    return sum("hopper_" in launch.symbol for launch in driver.launches)


def linear(tokens=32, rows=64, row_stride=64):
    x = on_gpu(
        torch.empty(tokens, 72, dtype=torch.bfloat16).as_strided((tokens, 64), (row_stride, 1))
    )
    sp.fused_linear(x, empty(rows, 64), out=empty(tokens, rows))


def moe(tokens=512, intermediate=16, weights=torch.float32, top_k=2):
    x, ids = empty(tokens, 64), empty(tokens, top_k, dtype=torch.int32)
    experts = empty(4, 2 * intermediate, 64), empty(4, 64, intermediate)
    sp.fused_moe(x, *experts, empty(tokens, top_k, dtype=weights), ids, out=x)


def test_many_tokens_are_tiled_unless_the_weights_are_small(driver):
    linear(), linear(tokens=200), linear(tokens=200, rows=80_000), linear(tokens=300)
    assert kernels(driver) == ["hopper_linear", "hopper_linear", "hopper_gemm", "hopper_gemm"]
    linear(tokens=300, rows=63)
    assert kernels(driver) == ["hopper_linear"]


def test_many_pairs_are_loaded_in_a_way_that_suits_the_experts_width(driver):
    gathered, wide = ["hopper_moe_gemm"] * 2, ["hopper_moe_wide_gemm"] * 2
    for tokens, intermediate, products in (
        (4, 2048, gathered),
        (2048, 16, gathered),
        (2048, 512, wide),
        (2048, 2048, ["moe_sort_rows", *gathered]),
    ):
        moe(tokens, intermediate)
        assert kernels(driver)[1:-1] == products


def test_one_expert_for_each_token_needs_no_sum_unless_the_rows_are_sorted(driver):
    for intermediate, last in ((16, "hopper_moe_gemm"), (2048, "moe_sum")):
        moe(4096, intermediate, top_k=1)
        assert kernels(driver)[-1] == last


def test_calls_that_do_not_fit_get_the_portable_kernels(driver):
    linear(row_stride=65), linear(row_stride=0)
    assert kernels(driver) == ["linear", "linear"]
    moe(tokens=64, weights=torch.bfloat16)
    assert kernels(driver)[1:-1] == ["hopper_moe_gemm", "gated_activation", "hopper_moe_gemm"]


def test_other_gpus_get_the_portable_kernels(driver):
    skip_unless_built_for(80)
    driver.capabilities = [80]
    linear(), moe()
    assert len(driver.launches) > 2 and hopper_launches(driver) == 0


def fp8(*shape):
    return empty(*shape, dtype=torch.float8_e4m3fn)


def test_fp8_weights_have_a_variant_for_every_number_of_tokens(driver):
    one = empty(1, dtype=torch.float32)
    for rows, width in ((64, 128), (20_000, 8192)):
        weight = fp8(rows, width)
        for tokens, rounds in itertools.product(range(1, 80, 7), (False, True)):
            before, given = len(driver.launches), {"weight_scale": one, "fp8_inputs": rounds}
            sp.fused_linear(empty(tokens, width), weight, out=empty(tokens, rows), **given)
            assert len(driver.launches) - before == 1 + (rounds and tokens > 8)
    assert hopper_launches(driver) == 48


@pytest.mark.parametrize("capability", [80, 90, 100, 120])
def test_fp8_experts_run_or_are_refused_by_name(capability, driver):
    skip_unless_built_for(capability)
    driver.capabilities = [capability]
    scales = dict.fromkeys(("w1_scale", "w2_scale"), empty(4, dtype=torch.float32))
    for tokens, rounds in itertools.product((2, 100), (False, True)):
        x, routes = empty(tokens, 64), (empty(tokens, 2), empty(tokens, 2, dtype=torch.int32))
        refusal = pytest.raises(sp.UnsupportedError, match="sm_80 has no FP8 instructions")
        with refusal if capability == 80 else nullcontext():
            sp.fused_moe(x, fp8(4, 32, 64), fp8(4, 64, 16), *routes, x, **scales, fp8_inputs=rounds)
    assert len(driver.launches) == (0 if capability == 80 else 4 * 5 + 2)

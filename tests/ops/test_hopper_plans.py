"""Which calls get Hopper's own kernels."""

import pytest
import torch

import sgl_prebuilt as sp
from support.fake_tensors import on_gpu

pytestmark = pytest.mark.fake_driver


def empty(*shape, dtype=torch.bfloat16):
    return on_gpu(torch.empty(shape, dtype=dtype))


def hopper_launches(driver):
    return sum("hopper_" in launch.symbol for launch in driver.launches)


def prefill(head_dim=128, page_size=16, heads=8, scale=None, dtype=torch.bfloat16, pages=4):
    query, cache = (
        empty(70, heads, head_dim, dtype=dtype),
        empty(pages, page_size, 1, head_dim, dtype=dtype),
    )
    indices = (empty(*shape, dtype=torch.int32) for shape in ((1, 4), (1,), (2,)))
    sp.paged_prefill_attention(query, cache, cache, *indices, scale, out=query)


def moe(tokens=512, weights=torch.float32):
    x, ids = empty(tokens, 64), empty(tokens, 2, dtype=torch.int32)
    sp.fused_moe(x, empty(4, 32, 64), empty(4, 64, 16), empty(tokens, 2, dtype=weights), ids, out=x)


def test_calls_that_fit(driver):
    prefill(), prefill(head_dim=40, page_size=256, heads=64), moe()
    assert hopper_launches(driver) == 4


def test_calls_that_do_not_fit_get_the_portable_kernels(driver):
    for change in (
        {"head_dim": 136},
        {"head_dim": 12},
        {"page_size": 8},
        {"page_size": 48},
        {"heads": 65},
        {"scale": 0.0},
        {"dtype": torch.float32},
        {"pages": 0},
    ):
        prefill(**change)
    moe(tokens=4)
    assert len(driver.launches) > 8 and hopper_launches(driver) == 0
    moe(weights=torch.bfloat16)
    assert hopper_launches(driver) == 2


def test_other_gpus_get_the_portable_kernels(driver):
    driver.capabilities = [80]
    prefill(), moe()
    assert len(driver.launches) > 3 and hopper_launches(driver) == 0

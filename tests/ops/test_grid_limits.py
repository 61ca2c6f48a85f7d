"""Sizes that need more than the 65,535 blocks that a grid may have in y."""

import pytest
import torch

import sgl_prebuilt as sp
from support.fake_tensors import on_gpu

pytestmark = pytest.mark.fake_driver
WIDE = 2**25 + 1


def empty(*shape, dtype=torch.float32):
    return on_gpu(torch.empty(shape, dtype=dtype))


def launch_wide(op):
    """Returns how many threads the grid must have."""
    index, caches = empty(1, dtype=torch.int64), [empty(1, 1, 1, 2), empty(1, 1, 1, 2)]
    if op == "moe_sum":
        sp.moe_sum(empty(1, 1, WIDE), empty(1, WIDE))
        return WIDE
    if op == "store_kv":
        key, cache = empty(1, 1, WIDE), empty(1, 1, 1, WIDE)
        sp.store_kv(key, key, cache, cache, index)
        return WIDE
    if op == "rotary_embedding":
        sp.rotary_embedding(index, empty(1, WIDE, 2), None, 2, empty(1, 2))
        return WIDE
    sp.rope_and_store_kv(empty(1, 2**20, 2), index, empty(1, 2), *caches, index)
    return 32 * 2**20  # a warp for each head


@pytest.mark.parametrize("op", ["moe_sum", "store_kv", "rotary_embedding", "rope_and_store_kv"])
def test_a_very_wide_token(driver, op):
    threads = launch_wide(op)
    (launch,) = driver.launches
    _, y, z = launch.grid
    assert z > 1 and (y - 1) * z * launch.threads < threads <= y * z * launch.threads


def test_fused_linear_takes_any_number_of_rows(driver):
    for rows in (8, 524_280, 524_281, 528_008, 5_000_000):
        sp.fused_linear(empty(rows, 1), empty(1, 1), out=empty(rows, 1))
    assert [launch.grid for launch in driver.launches] == [
        (1, 1, 1),
        (1, 65_535, 1),
        (1, 32_768, 2),
        (1, 33_001, 2),
        (1, 62_500, 10),
    ]
    rows = empty(2**30 + 1, 1, dtype=torch.bfloat16)  # never touched, so it takes no memory
    with pytest.raises(ValueError, match="at most 1073741824 rows of input"):
        sp.fused_linear(rows, rows[:1], out=rows)

"""How Hopper's linear layer divides its work, for which shapes."""

import pytest
import torch

import sgl_prebuilt as sp
from support.launched import empty

pytestmark = pytest.mark.fake_driver


@pytest.mark.parametrize(
    ("rows", "is_fp8", "split"), [(28_672, False, 2), (28_672, True, 1), (22_016, True, 2)]
)
def test_fp8_weights_are_split_only_if_the_last_wave_is_mostly_empty(driver, rows, is_fp8, split):
    weight = empty(rows, 2048, dtype=torch.float8_e4m3fn if is_fp8 else torch.bfloat16)
    scales = empty(rows, 1, dtype=torch.float32) if is_fp8 else None
    x, out = empty(1, 2048), empty(1, rows)
    sp.fused_linear(x, weight, weight_scale=scales, constant_weight=True, out=out)
    assert driver.launches[-1].grid[0] == split * rows // 64

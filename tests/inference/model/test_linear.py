"""Which of the engine's products go to `fused_linear`."""

import pytest
import torch

from sgl_prebuilt.inference.checkpoint.matrix import Matrix
from sgl_prebuilt.inference.model.linear import Linear
from support.launched import empty
from support.targets import skip_unless_built_for

pytestmark = pytest.mark.fake_driver


def fused(linear, dtype=torch.bfloat16):
    counts = 8, 64, 256, 8192
    return max(n for n in counts if linear._fuses(empty(n, 16, dtype=dtype)))


def in_fp8(rows=64, quantises_inputs=True):
    scales = empty(rows, 1, dtype=torch.float32)
    return Linear(Matrix(empty(rows, 16, dtype=torch.float8_e4m3fn), scales, quantises_inputs))


def test_hopper_fuses_many_tokens_only_where_its_tiles_take_them(driver):
    assert fused(Linear(Matrix(empty(64, 16)))) == 64
    assert fused(Linear(Matrix(empty(2**20, 16)))) == 256
    assert fused(Linear(Matrix(empty(64, 16)), activation="silu")) == 8192
    assert fused(in_fp8()) == 8192
    assert fused(in_fp8(), torch.float32) == 64
    assert fused(in_fp8(rows=72)) == 64
    assert fused(in_fp8(quantises_inputs=False)) == 64


def test_other_gpus_fuse_only_a_few_tokens(driver):
    skip_unless_built_for(80)
    driver.capabilities = [80]
    assert fused(Linear(Matrix(empty(64, 16)), activation="silu")) == 8

"""For tests of which kernels an op launches on the fake driver."""

import re

import torch

from support.fake_tensors import on_gpu


def empty(*shape, dtype=torch.bfloat16):
    return on_gpu(torch.empty(shape, dtype=dtype))


def kernels(driver):
    """The names of those that were launched since the last call of this."""
    names = [
        re.match(r"(?:_ZN6sglang\d+)?([a-z0-9_]+)", each.symbol)[1] for each in driver.launches
    ]
    driver.launches.clear()
    return [re.sub(r"_bf16.*", "", name) for name in names]

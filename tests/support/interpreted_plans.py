"""Runs the ops' real plans on CPU tensors, with the Triton sources in Triton's interpreter.

The process needs Triton and triton_aot/ on its path, and TRITON_INTERPRET=1.
"""

import math
import runpy
from contextlib import contextmanager
from unittest import mock

import torch

from sgl_prebuilt.machine import Gpu
from sgl_prebuilt.runtime import device, op
from sgl_prebuilt.runtime.tensors import Layout
from support.commands import ROOT

KERNELS = {
    kernel.name: getattr(__import__(kernel.source.removesuffix(".py")), kernel.name)
    for path in (ROOT / "triton_aot").glob("*_variants.py")
    for kernel in runpy.run_path(str(path))["KERNELS"]
}


class _Device(device.Device):
    """The installed pack's portable variants for an H100, of which nothing is loaded."""

    def __init__(self):
        gpu = Gpu(0, "interpreter", 90, 132, 232_448)
        with mock.patch.multiple(device, require_driver=mock.DEFAULT, gpus=lambda: [gpu]):
            super().__init__(device.installed_pack(), 0)

    def shipped(self, kernel, constant):
        return [] if "hopper" in kernel else super().shipped(kernel, constant)

    def _load(self, kernel, variant):
        entry = self._entry(kernel, variant)
        return device.LoadedVariant((kernel, entry), entry.threads, entry.constants)


def _layout(tensor, position):
    last = tensor.dim() - 1
    strides = [
        s if n > 1 else int(i == last)
        for i, (n, s) in enumerate(zip(tensor.shape, tensor.stride(), strict=True))
    ]
    apart = strides[1:] if last == 1 and strides[0] == 1 < strides[1] else strides[:-1]
    alignment = math.gcd(16, tensor.data_ptr(), *(s * tensor.itemsize for s in apart))
    return Layout(position, tensor.dtype, tuple(tensor.shape), tuple(strides), alignment)


def _moe_sum(out, input, out_stride, token_stride, slot_stride, top_k, width, *, tokens, **others):
    """The one CUDA kernel in a plan of Triton ones."""
    assert (others["residual"], others["scale"]) == (None, 1)
    slots = input.as_strided((tokens, top_k, width), (token_stride, slot_stride, 1))
    out.as_strided((tokens, width), (out_stride, 1)).copy_(slots.float().sum(1))


@contextmanager
def interpreted(tamper=lambda arguments: None):
    """Inside, ops run their plans. Yields the (kernel, arguments) of the launches, as they come."""
    launched = []

    def run(self, *given):
        layouts = [_layout(v, i) if torch.is_tensor(v) else v for i, v in enumerate(given)]
        launches, scratch_bytes = self._make_plan(0, layouts)
        scratch = torch.full((scratch_bytes,), 0x7F, dtype=torch.uint8)

        def resolve(value):
            if not isinstance(value, Layout):
                return value
            if value.position is None:
                return scratch[value.offset :].view(value.dtype)
            return given[value.position]

        for (kernel, entry), grid, arguments, _ in launches:
            assert arguments.keys() == {param.name for param in entry.visible_params}
            launched.append((kernel, dict(arguments)))
            tamper(arguments)
            values = {name: resolve(value) for name, value in arguments.items()}
            if kernel == "moe_sum":
                _moe_sum(**values, tokens=grid[0])
                continue
            # A null pointer is still a pointer, where None would be a constexpr.
            values = {name: torch.zeros(1) if v is None else v for name, v in values.items()}
            KERNELS[kernel][grid](**values, **entry.constants | {"PDL": False})

    gpu = _Device()
    with (
        mock.patch.object(op._Op, "_run", run),
        mock.patch.object(op, "installed_device", lambda _: gpu),
    ):
        yield launched

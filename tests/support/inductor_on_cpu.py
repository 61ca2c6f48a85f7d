"""For a test program: Inductor writes, compiles and tunes Triton kernels for tensors on the CPU.

It takes them for a GPU's. Its launches reach a fake driver, so they compute nothing.
"""

import hashlib
import os
from contextlib import nullcontext
from pathlib import Path

from support.triton_real_driver import CAPABILITY, events, note_launch

# isort: split
# Inductor asks for a GPU as it is imported, so the fake one comes first.
import torch
import torch._dynamo.device_interface
import torch._inductor.config
from torch._inductor.codegen.cpu_device_op_overrides import CpuDeviceOpOverrides
from torch._inductor.runtime import benchmarking, hints, triton_helpers, triton_heuristics


class _StaticLauncher:
    """Torch's own launcher, which reads a cubin from Triton's cache folder."""

    loaded = []  # noqa: RUF012

    @classmethod
    def _load_kernel(cls, path, name, shared, device):
        cls.loaded.append((name, hashlib.sha256(Path(path).read_bytes()).hexdigest()))
        handles = (1, len(cls.loaded)) if torch.__version__ >= "2.13" else (len(cls.loaded),)
        return *handles, 64, 0

    @classmethod
    def _launch_kernel(cls, function, x, y, z, warps, *_):
        note_launch(*cls.loaded[function - 1], (x, y, z), 32 * warps, "static")

    @staticmethod
    def _unload_kernel(module):
        pass


class _Interface(torch._dynamo.device_interface.CpuInterface):
    device = staticmethod(lambda index: nullcontext())
    current_device = get_raw_stream = exchange_device = maybe_exchange_device = staticmethod(
        lambda *_: 0
    )


def time_launches(self, fn, *args, **kwargs):
    """Larger grids are quicker, or slower. These launches are not the program's."""
    count = len(events["launches"])
    fn()
    tried = events["launches"][count:]
    del events["launches"][count:]
    events["timings"] += 1
    work = sum(launch["threads"] * launch["grid"][0] for launch in tried)
    if not tried:  # one of torch's own kernels, which loses
        return 1e9
    return float(work) if os.environ.get("SMALLEST_WINS") else 1 / work


def _benchmark(self, fn, fn_args=None, fn_kwargs=None, *args, **kwargs):
    return time_launches(self, lambda: fn(*(fn_args or ()), **(fn_kwargs or {})))


_GPU = hints.DeviceProperties("cuda", 0, 132, CAPABILITY, CAPABILITY // 10, 65536, 2048, 1024, 32)
hints.DeviceProperties.create = lambda device: _GPU
triton_helpers.set_driver_to_gpu = triton_helpers.set_driver_to_cpu = lambda: None
triton_heuristics.CachingAutotuner.get_device_interface = lambda self: _Interface
benchmarking.Benchmarker.benchmark = _benchmark
benchmarking.Benchmarker.benchmark_cpu = time_launches
# Tuning at compile time puts this after `with`.
CpuDeviceOpOverrides.device_guard = lambda self, index: "torch.no_grad()"
torch._C._StaticCudaLauncher = _StaticLauncher
if hasattr(torch._C, "_FastCudaLauncher"):
    del torch._C._FastCudaLauncher
torch._inductor.config.cpu_backend = "triton"

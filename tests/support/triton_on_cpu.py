"""For a test program: Triton really compiles, and launches into a list. Packs get a fake driver."""

import atexit
import hashlib
import json
import os
import sys
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from support.fake_driver import FakeDriver, shared_memory

CAPABILITY = int(os.environ.get("CAPABILITY", "90"))
driver = FakeDriver(os.environ["LIBCUDA"])
driver.capabilities = [CAPABILITY]
jit_launches, timings = [], []
# Each Triton has a cache of its own here, so its library need not be hashed for the cache's keys.
triton.runtime.cache.triton_key = lambda: triton.__version__


def tensor(size=64, dtype=None, offset=0):
    # Only now, since a program that is not served can save these seconds with triton.MockTensor.
    import torch

    from support.fake_tensors import on_gpu

    return on_gpu(torch.zeros(size + offset, dtype=dtype)[offset:])


if "torch" in sys.modules:  # a served program, whose MockTensors need the fake streams too
    tensor()


def _launcher(source, metadata):
    def launch(x, y, z, stream, cubin, *_):
        jit_launches.append({"symbol": metadata.name, "grid": [x, y, z], "cubin": cubin})

    return launch


def _load_binary(name, cubin, shared, device):
    return 1, hashlib.sha256(cubin).hexdigest(), 32, 0, 1024


def _benchmark(call, quantiles):
    """The last config wins, or the first. Their launches are not the program's."""
    counts = len(jit_launches), len(driver.launches)
    timings.append(call())
    del jit_launches[counts[0] :], driver.launches[counts[1] :]
    return [len(timings) ** (1 if os.environ.get("FIRST_WINS") else -1)] * 3


@atexit.register
def _report():
    served = list(map(vars, driver.launches))
    print(
        json.dumps(
            {
                "jit": jit_launches,
                "served": served,
                "timings": len(timings),
                "maps": driver.tensor_maps,
            }
        )
    )


triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", CAPABILITY, 32),
        get_benchmarker=lambda: _benchmark,
        launcher_cls=_launcher,
        utils=SimpleNamespace(
            load_binary=_load_binary,
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": shared_memory(CAPABILITY)},
        ),
    )
)

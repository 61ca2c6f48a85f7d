"""Lets a program ask Triton about the GPU without its `cuda_utils` stub.

Triton compiles that as soon as its driver is touched, which libraries do at import.
"""

import sys
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

from triton.backends.nvidia.driver import CudaLauncher, CudaUtils

from sgl_prebuilt.recording.patching import hide_from_dynamo, wrap

#: Each is called when a kernel is loaded, or code outside Triton uses the stub.
on_need: list[Callable[[], None]] = []


@cache  # so that it patches only once
def defer_compilation() -> None:
    initialise = CudaUtils.__init__

    @cache
    def loaded() -> SimpleNamespace:
        initialise(functions := SimpleNamespace())
        return functions

    def forward(utils: Any, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        function = getattr(loaded(), name)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if name == "load_binary" or not caller.startswith("triton."):
            for notify in on_need:
                notify()
        return function

    def make_launcher(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        loaded()  # which defines the type of a tensor descriptor, and a launcher reads that once
        original(*args, **kwargs)

    wrap(CudaLauncher, "__init__", make_launcher)
    hide_from_dynamo(forward.__code__)
    CudaUtils.__init__ = lambda utils: None
    CudaUtils.__getattr__ = forward
    CudaUtils.get_device_properties = _device_properties


def _device_properties(utils: Any, device: int) -> dict[str, int]:
    import torch

    known: Any = torch.cuda.get_device_properties(device)
    try:
        return {
            "max_shared_mem": known.shared_memory_per_block_optin,
            "max_num_regs": known.regs_per_multiprocessor,
            "multiprocessor_count": known.multi_processor_count,
            "warpSize": known.warp_size,
            "sm_clock_rate": known.clock_rate,
            "mem_clock_rate": known.memory_clock_rate,
            "mem_bus_width": known.memory_bus_width,
        }
    except AttributeError:  # an older torch
        return dict(utils.__getattr__("get_device_properties")(device))

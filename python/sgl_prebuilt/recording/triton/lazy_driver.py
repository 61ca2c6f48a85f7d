"""Lets a program ask Triton about the GPU without running gcc.

Triton compiles a C extension as soon as its driver is touched, which libraries do at import.
"""

from typing import Any

import torch
from triton.backends.nvidia.driver import CudaUtils


def defer_compilation() -> None:
    compile_extension = CudaUtils.__init__

    def compile_on_demand(utils: Any, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        compile_extension(utils)
        return object.__getattribute__(utils, name)

    CudaUtils.__init__ = lambda utils: None
    CudaUtils.__getattr__ = compile_on_demand
    CudaUtils.get_device_properties = _device_properties


def _device_properties(utils: Any, device: int) -> dict[str, int]:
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

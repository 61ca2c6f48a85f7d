"""What is known of the installed CuTe DSL."""

import sys

from sgl_prebuilt.capture.requests import version_of

KIND, ORIGIN = "cute", "CuTe DSL"
#: The name by which `--allow` lets all of its kernels through.
EVERYTHING = "cute"


def packages() -> dict[str, str]:
    return {"nvidia-cutlass-dsl": version_of("nvidia-cutlass-dsl", "cutlass")}


def flavour() -> dict[str, str]:
    """One release has a compiler for each major version of CUDA, and chooses among them."""
    cuda = sys.modules["cutlass.base_dsl.version_info"].CUDA_VERSION
    return {"the CUDA of CuTe DSL": f"{cuda.major}.{cuda.minor}"}

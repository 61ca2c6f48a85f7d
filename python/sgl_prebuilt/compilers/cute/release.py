"""What is known of the installed CuTe DSL."""

import os
import re
import sys

from sgl_prebuilt._shared.privacy import holds_home, home_folder
from sgl_prebuilt.capture.requests import version_of

KIND, ORIGIN = "cute", "CuTe DSL"
#: The name by which `--allow` lets all of its kernels through.
EVERYTHING = "cute"


def packages() -> dict[str, str]:
    return {"nvidia-cutlass-dsl": version_of("nvidia-cutlass-dsl", "cutlass")}


def is_private(code: bytes) -> bool:
    """The DSL appends constant arguments to a function's name, with `_` for a path's slashes."""
    words = re.findall(rb"[^\W_]+", os.fsencode(home_folder()))
    return holds_home(code) or bool(words and re.search(b"__%s_" % b"_*".join(words), code))


def flavour() -> dict[str, str]:
    """One release has a compiler for each major version of CUDA, and chooses among them."""
    cuda = sys.modules["cutlass.base_dsl.version_info"].CUDA_VERSION
    return {"the CUDA of CuTe DSL": f"{cuda.major}.{cuda.minor}"}

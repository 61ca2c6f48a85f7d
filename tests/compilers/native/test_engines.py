"""The modules that the engines' own libraries build with the installed nvcc, for an H100."""

import os
from pathlib import Path

import pytest

from support.programs import Program, hits, needs

TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
pytestmark = [
    pytest.mark.timeout(900),
    pytest.mark.skipif(not (TOOLKIT / "bin/nvcc").exists(), reason="needs a CUDA toolkit"),
]
TILELANG = """
import tilelang, tilelang.language as T

def go(factor=2):
    @T.prim_func
    def scale(x: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(128):
                x[i] = x[i] * factor

    # Releases before 0.1.10 take the target as text.
    is_old = tilelang.__version__.startswith("0.1.9")
    target = "cuda -arch=sm_90a" if is_old else {"kind": "cuda", "arch": "sm_90a"}
    result(tilelang.compile(scale, target=target).get_kernel_source().encode())
"""
SGLANG = """
import torch
torch.cuda.get_device_capability = lambda *_: (9, 0)

def go(factor=2):
    from sglang.kernels.ops.layernorm import norm
    result(callable(norm._jit_qknorm_module(64 * factor, torch.bfloat16).qknorm))
"""


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(TILELANG, marks=needs("tilelang"), id="tilelang"),
        pytest.param(SGLANG, marks=needs("sglang"), id="sglang"),
    ],
)
def test_a_module_is_recorded_from_a_warm_cache_and_served(tmp_path, source):
    program = Program(tmp_path, source, env={"CUDA_HOME": TOOLKIT})
    warm = program.warm_up("go()")
    # With -lineinfo, nvcc puts the temporary folder's path into the module.
    assert program.record("go()", env={"TMPDIR": tmp_path}).results == warm.results
    program.build()
    served = program.serve("go()")
    assert served.results == warm.results and hits(served, "native")
    assert program.serve("try:go(4)\nexcept Exception:pass", status=1).summary["totals"]["miss"]

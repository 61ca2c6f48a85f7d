"""What only shows in a process that has done nothing yet."""

import os
import subprocess
import sys

import pytest


def run(script, **environment):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    result = subprocess.run(
        [sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=100
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_the_package_its_packs_and_its_builder_import_no_torch():
    script = """
import sys, sgl_prebuilt, sgl_prebuilt.cli, sgl_prebuilt.pack.verify, sgl_prebuilt.build.builder
print(not {"torch", "triton", "numpy"} & set(sys.modules), sgl_prebuilt.__version__[0].isdigit())
"""
    assert run(script) == ["True", "True"]


@pytest.mark.parametrize(
    "imports",
    ["sgl_prebuilt, torch", "torch, sgl_prebuilt", "sgl_prebuilt.runtime.op, torch"],
)
def test_ops_are_registered_in_any_order_of_import(imports):
    script = f"""
import sys, {imports}
print(torch.ops.sgl_prebuilt.rmsnorm(torch.full((1, 1), 3.0), torch.ones(1), 0.0).item())
print("triton" in sys.modules, "torch._dynamo" in sys.modules)
"""
    assert run(script) == ["1.0", "False", "False"]


def test_a_first_use_inside_torch_compile():
    script = """
import sgl_prebuilt, torch
f = torch.compile(lambda x: sgl_prebuilt.silu_and_mul(x), fullgraph=True, backend="eager")
print(f(torch.zeros(2, 8)).shape[1])
"""
    assert run(script) == ["4"]


@pytest.mark.gpu
@pytest.mark.parametrize("access", ["table", "attributes"])
def test_fork_after_import_and_then_first_calls_inside_capture(access):
    script = """
import os, torch, sgl_prebuilt as sp
from sgl_prebuilt.runtime.tensors import USES_EXCHANGE_TABLE
if child := os.fork():
    os._exit(os.waitpid(child, 0)[1] != 0)
# Only now: this starts OpenMP's threads, which do not survive a fork.
from support.op_samples import assert_same, map_tensors, op_samples, outcome
for name, arguments in op_samples().items():
    arguments, graph = map_tensors(torch.Tensor.cuda, arguments), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = outcome(getattr(sp, name), arguments)
    graph.replay()
    assert_same(captured, outcome(getattr(sp, name), arguments))
print(USES_EXCHANGE_TABLE, hasattr(torch.Tensor, "__dlpack_c_exchange_api__"))
"""
    uses_table, has_table = run(script, SGL_PREBUILT_TENSOR_ACCESS=access)
    assert uses_table == (has_table if access == "table" else "False")

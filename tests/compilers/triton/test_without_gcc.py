"""A missed kernel is compiled by Triton's own ptxas, and launched with no C stub."""

import pytest

from support import commands
from support.triton_programs import each_release, report
from support.triton_stubs import StubMachine

pytestmark = pytest.mark.toolchain
PROGRAM = """
import sys, torch, triton, triton.language as tl
from support.triton_real_driver import fake
from support.fake_tensors import on_gpu
from benchmarks.recording.feature_kernels import feature_calls

@triton.jit
def fill(out, value, flag, pair, absent, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), value + flag + pair[0] + pair[1])

x, out = (on_gpu(torch.zeros(128, 128, dtype=torch.float16)) for _ in range(2))
fill[(1,)](out, 2.5, True, (7, 1), None, 16)
if sys.argv[1:]:
    fill[(3, 2)](out, 2**40, False, (x.shape[0], -3), None, 32)
    signature = dict(out="*fp16", value="i32", flag="i1", pair=("i32", "i64"))
    signature |= dict(absent="constexpr", BLOCK="constexpr")
    source = triton.compiler.ASTSource(fill, signature, {"absent": None, "BLOCK": 64})
    triton.compile(source)[(5, 1, 1)](out, 9, True, (4, 5), None, 64)
    for call in feature_calls(x, out).values() if sys.argv[2:] else ():
        call()
names = {x.data_ptr(): "x", out.data_ptr(): "out"}
for launch in fake.launches:
    print("LAUNCH", launch.symbol, launch.grid, launch.threads, launch.shared, launch.cluster,
          launch.cooperative, [names.get(p, p) for p in launch.params if p in names or p < 2**41])
"""


def launches(run):
    return [line for line in run.stdout.splitlines() if line.startswith("LAUNCH")]


@pytest.mark.parametrize("version", each_release())
def test_each_sort_of_argument_arrives_as_with_tritons_own_launcher(
    tmp_path_factory, tmp_path, version
):
    machine = StubMachine(tmp_path_factory, version, PROGRAM)
    machine.path.append(commands.ROOT)
    machine.record()
    machine.build("--exact")
    alone = launches(machine.app(steps="more"))
    served = machine.serve("more features", **machine.elsewhere(tmp_path))
    assert launches(served)[: len(alone)] == alone and len(alone) == 3
    # The fake driver does not take these from Triton's own launcher.
    product, again, _, tuples, _, clusters, cooperative, _, _ = launches(served)[3:]
    assert product.count("128, 128, 128, 1") == again.count("128, 128, 128, 1") == 3
    assert "['out', 128, 'x', 128" in tuples
    assert "(4, 2, 1)" in clusters and "(2, 1, 1) False" in clusters and " True " in cooperative
    assert {tool.partition("-")[0] for tool in report(served)["tools"]} == {"ptxas"}
    assert served.stderr.count("falling back to the JIT: __main__.fill has no variant") == 1

"""The real SGLang's way of calling Inductor, with kernels that are launched on a fake GPU."""

from support.isolation import build_fake_libcuda
from support.programs import Program, hits, needs

pytestmark = needs("sglang")
SOURCE = """
import sglang.srt.compilation.compiler_interface as sglang
from support import inductor_on_cpu
import torch

def backend(graph, inputs):
    adaptor = sglang.InductorAdaptor()
    adaptor.initialize_cache(os.environ.get("SGLANG_CACHE_DIR") or os.path.expanduser("~/sglang"))
    return adaptor.compile(graph, inputs, {"triton.cudagraphs": False})[0]

def go():
    torch.compile(lambda x: x.sin() * 2, backend=backend, dynamic=True)(torch.ones(4096))
    result([launch["cubin"] for launch in inductor_on_cpu.events["launches"]])
"""


def test_a_piecewise_graph_is_served(tmp_path):
    driver = build_fake_libcuda(tmp_path, "triton_libcuda.cpp")
    env = {"LIBCUDA": driver, "TRITON_LIBCUDA_PATH": tmp_path, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    program = Program(tmp_path, SOURCE, env=env | {"TRITON_DISABLE_LINE_INFO": "1"})
    alone = program.warm_up("go()")
    assert program.record("go()").results == alone.results != ["[]"]
    program.build()
    served = program.serve("go()")
    assert served.results == alone.results and hits(served, "inductor") == 1
    missed = program.serve("go()", flags=[], edit=("app.py", "x.sin()", "x.cos()"))
    assert missed.results == ["[]"] and "running it eagerly" in missed.stderr

"""Real CuTe DSL, compiling for sm_90a with no GPU. A result is the kernel's object file."""

import pytest

from support.programs import Program, hits, needs

pytestmark = needs("cutlass")
KERNELS = """
import os
import cutlass, cutlass.cute as cute

FACTOR = 2.0

@cute.kernel
def scale(x: cute.Tensor, offset: cutlass.Constexpr):
    i, _, _ = cute.arch.thread_idx()
    x[i] = x[i] * FACTOR + offset  # PLANTED_REMARK

@cute.jit
def launch(x: cute.Tensor):
    scale(x, float(os.environ.get("OFFSET", "0"))).launch(grid=(1, 1, 1), block=(128, 1, 1))

def compiled(size=128, align=4, options="--enable-tvm-ffi"):
    tensor = cute.runtime.make_fake_compact_tensor(cutlass.Float32, (size,), assumed_align=align)
    return cute.compile(launch, tensor, options=options)
"""
SOURCE = """
import pathlib, tempfile
import kernels

def go(**arguments):
    kernel, file = kernels.compiled(**arguments), pathlib.Path(tempfile.mkdtemp(), "kernel.o")
    if "tvm" in arguments.get("options", "tvm"):
        kernel.export_to_c(str(file), function_name="kernel")
    result(file.read_bytes() if file.exists() else kernel.dump_to_object("kernel"))

def counted(size):
    print("traced")
    return kernels.compiled(size)

def through_flashinfer():
    from flashinfer.jit.cute_dsl_core import build_and_load_cute_dsl_kernel as build
    result(callable(build("own", "scale", lambda: counted(128), [__file__])))

def through_quack():
    from quack.cache import jit_cache
    cached = jit_cache(counted)
    result(all(callable(cached(size)) for size in (128, 64, 32)))

def through_sglang():
    from sglang.kernels.jit.cute_aot_cache import get_jit_cache
    if ("scale", 128) not in (cache := get_jit_cache("own")):
        cache["scale", 128] = counted(128)
    result(callable(cache["scale", 128]))
"""
ENV = {"CUTE_DSL_ARCH": "sm_90a", "FLASHINFER_CUDA_ARCH_LIST": "9.0a"}
STEPS = "go()", "go(options='')"
CHANGES = (
    *("go(size=64)", "go(align=16)", "go(options='--enable-tvm-ffi --opt-level 0')"),
    *("go(options='--enable-tvm-ffi --gpu-arch sm_80')", "go(options='--generate-line-info')"),
    *("os.environ['OFFSET']='1';go()", "del os.environ['OFFSET'];kernels.FACTOR=3.0;go()"),
)


@pytest.fixture
def program(tmp_path):
    return Program(tmp_path, SOURCE, {"kernels.py": KERNELS}, ENV)


def test_a_kernel_is_the_compilers_own_and_any_change_is_a_miss(program):
    alone = program.alone(*STEPS, *CHANGES).results
    assert len(set(alone)) == len(alone)  # or a change could not fail
    assert program.record(*STEPS).results == alone[:2]
    program.build()
    served = program.serve(*STEPS, *CHANGES, status=1).results
    assert served[:2] == alone[:2]
    assert all(line.startswith("miss: launch") for line in served[2:]), served
    assert "the GPU is sm_80, not sm_90a" in served[5]
    allowed = program.serve("go(size=64)", flags=["--strict", "--allow", "cute"])
    assert allowed.results == alone[2:3]


@pytest.mark.parametrize(
    "library",
    [pytest.param(name, marks=needs(name)) for name in ("flashinfer", "quack", "sglang")],
)
def test_a_librarys_cache_skips_tracing_unless_anything_that_was_read_has_changed(program, library):
    step = f"through_{library}()"
    if "No module" in program.alone(f"try:{step}\nexcept ImportError as e:print(e)").stdout:
        pytest.skip("this release has no such cache")
    program.warm_up(step)
    assert "traced" in program.record(step).stdout
    program.build()
    served = program.serve(step)
    assert served.results == ["True"] and "traced" not in served.stdout and hits(served, "cute")
    comment = program.serve(step, edit=("kernels.py", "PLANTED_REMARK", "another remark"))
    assert comment.results == ["True"] and "traced" in comment.stdout
    for changed in (
        program.serve(step, edit=("kernels.py", "+ offset", "- 1"), status=1),
        program.serve("kernels.FACTOR=3.0", step, status=1),
        program.serve(step, env={"OFFSET": "1"}, status=1),
    ):
        assert "the traced code differs" in changed.results[0]

"""Real NVRTC under CuPy and Humming, compiling for sm_90 with no GPU. A result is the cubin."""

import pytest

from sgl_prebuilt.compilers.nvrtc.inputs import facts_of
from support import commands
from support.programs import Program, hits, needs

FILES = {
    "factor.h": "#define FACTOR 2 // PLANTED_REMARK\n",
    "scale.cu": """
        #include "factor.h"
        template <int N> __global__ void scale(float* x) { *x = *x / 3 * FACTOR + N; }
    """,
}
CUPY = """
from cupy.cuda import compiler
compiler._get_arch_for_options_for_nvrtc = lambda arch: (f"-arch=sm_{arch}", "cubin")
KERNEL = open(os.path.dirname(__file__) + "/scale.cu").read()

def go(*options, source=KERNEL, name="scale<1>", arch="90"):
    options = "-I" + os.path.dirname(__file__), *options
    cubin, names = compiler.compile_using_nvrtc(source, options, arch, name_expressions=[name])
    result(cubin, names)
"""
HUMMING = """
import pathlib, types
import humming.jit.compiler as module
from humming.utils.nvrtc import _find_nvrtc_lib_dir
os.environ["LD_LIBRARY_PATH"] = _find_nvrtc_lib_dir()[0]  # for NVRTC's own second library
module.current_device = types.SimpleNamespace(is_ppu=False)
module.Compiler.include_dirs = staticmethod(lambda: [os.path.dirname(__file__)])
KERNEL = open(os.path.dirname(__file__) + "/scale.cu").read()

def go(exact=False, source=KERNEL, name="scale<1>", arch="90"):
    result(pathlib.Path(module.NVRTCCompiler.compile(source, arch, name, exact)).read_bytes())
"""
CHANGES = "go(source=KERNEL.replace('+','-'))", "go(name='scale<2>')", "go(arch='80')"


@pytest.mark.parametrize(
    ("source", "option"),
    [
        pytest.param(CUPY, "go('--use_fast_math')", marks=needs("cupy"), id="cupy"),
        pytest.param(HUMMING, "go(True)", marks=needs("humming"), id="humming"),
    ],
)
def test_a_kernel_is_the_compilers_own_and_any_change_is_a_miss(tmp_path, source, option):
    program = Program(tmp_path, source, FILES)
    steps = "go()", option, *CHANGES
    alone = program.alone(*steps).results
    assert len(set(alone)) == len(alone)  # or a change could not fail
    program.warm_up("go()")
    assert program.record("go()").results == alone[:1]
    program.build()
    served = program.serve(*steps, status=1)
    assert served.results[0] == alone[0] and hits(served, "nvrtc") == 1
    assert all(line.startswith("miss: scale (") for line in served.results[1:])
    (miss,) = program.serve("go()", edit=("factor.h", "2", "5"), status=1).results
    assert "a header differs" in miss


@pytest.mark.parametrize(
    ("option", "line"),
    [
        ("-I={}/own", '#include "factor.h"'),
        (" -I{}/own ", "/* #include first */ # \\\n include <factor.h>"),
        ("--include-path={}/link", '#include "outer.h"'),
    ],
)
def test_a_header_is_followed_however_it_is_reached(tmp_path, option, line):
    (tmp_path / "own/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "own/inner")
    (tmp_path / "own/inner/outer.h").write_text('#include "../factor.h"')
    (tmp_path / "own/cuda_fp16.h").write_text("// Copyright 2025 NVIDIA")
    seen = []
    for factor in ("2", "5"):
        (tmp_path / "own/factor.h").write_text(f"#define FACTOR {factor}")
        seen.append(facts_of([f"{line}\n#include <cuda_fp16.h>"], [option.format(tmp_path)]))
    assert seen[0] != seen[1] and not seen[0][1]
    (tmp_path / "own/cuda_fp16.h").write_text("// Copyright 2026 NVIDIA")
    assert facts_of([f"{line}\n#include <cuda_fp16.h>"], [option.format(tmp_path)]) == seen[1]


CACHES = (
    """
from pathlib import Path

def leave(variable, name, text):
    """
    + '"""As native code does: it compiles what it does not find."""'
    + """
    if not (file := Path(os.environ[variable], name)).exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        print("compiled")
    result(file.read_text())

def jiterator(kernel="erfinv"):
    leave("PYTORCH_KERNEL_CACHE_PATH", f"{kernel}_arch9.0_nvrtc13.0_sass_12_ab12", kernel)

def cudnn(entry="a/b/12cd", text="cubin"):
    leave("CUDA_CACHE_PATH", entry, text)
"""
)


def test_the_files_of_the_jiterator_and_of_the_driver_are_served(tmp_path):
    program = Program(tmp_path, CACHES)
    program.record("jiterator()", "cudnn()", "cudnn('a/b/ef', __file__)")
    program.build()  # which shows that the entry with a private path was left out
    served = program.serve("jiterator()", "cudnn()")
    assert served.results == ["erfinv", "cubin"] and "compiled" not in served.stdout
    missed = program.serve("jiterator('sinc')", "cudnn('0/1/23')", status=1)
    assert [row["name"] for row in missed.summary["misses"]] == ["sinc"]
    own = program.serve("cudnn()", env={"CUDA_CACHE_PATH": tmp_path / "own"})
    assert "compiled" in own.stdout and (tmp_path / "own/a/b/12cd").exists()
    assert "torch's jiterator" in commands.cli("list", program.lock).stdout

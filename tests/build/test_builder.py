"""Small projects through the real compilers."""

import os
import subprocess
import sys
import textwrap
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

import sgl_prebuilt as sp
from sgl_prebuilt._shared.locking import locked
from sgl_prebuilt.build import CudaKernel, Variant, builder as builder_module, toolchain, unit_cache
from sgl_prebuilt.build.builder import Builder, Project
from sgl_prebuilt.build.cuda.nvcc import translation_unit
from sgl_prebuilt.build.options import read_options, select_targets
from sgl_prebuilt.build.variant_lists import read_variant_lists
from sgl_prebuilt.pack.flavours import load_matrix
from sgl_prebuilt.pack.reader import Pack, installed_pack

pytestmark = pytest.mark.toolchain
MATRIX = load_matrix()
FLAVOUR = MATRIX.flavours[installed_pack().manifest.flavour]

FILL = """
#include "../common/value.cuh"
namespace sglang {
template <int kShared>
__global__ void __launch_bounds__(128) fill(float* out, int count) {
  __shared__ float staged[kShared];
  staged[threadIdx.x] = kValue * threadIdx.x;
  __syncthreads();
  out[threadIdx.x] = staged[count];
}
}
"""
DOUBLE = """
import triton
import triton.language as tl

@triton.jit
def double(x, BLOCK: tl.constexpr):
    at = x + tl.arange(0, BLOCK)
    tl.store(at, 2 * tl.load(at))
"""
FILL_VARIANT = 'Variant("small", "out: *fp32, count: i32", {"kShared": 128})'
DOUBLE_VARIANT = 'Variant("all", "x: *fp32 % 16", {"BLOCK": 256 if target.has_pdl else 128})'


class Workspace:
    def __init__(self, root):
        self.root, self.sources, self.output = root, root / "my kernels $(x)", root / "pack"
        self.sources.mkdir()
        (root / "common").mkdir()
        self.write("../common/value.cuh", "constexpr float kValue = 1;")

    def write(self, name, text):
        (self.sources / name).write_text(textwrap.dedent(text))

    def declare(self, kind, name, source, variants):
        file = f"{name}.cuh" if kind == "CudaKernel" else f"{name}.py"
        self.write(file, source)
        kernel = f"{kind}({name!r}, {file!r}, lambda target: {variants}, fuse_multiply_add=True)"
        self.write(f"{name}_variants.py", f"from sgl_prebuilt.build import *\nKERNELS = [{kernel}]")

    def cuda(self, source=FILL, variants=f"[{FILL_VARIANT}]"):
        self.declare("CudaKernel", "fill", source, variants)

    def triton(self, source=DOUBLE, variants=f"[{DOUBLE_VARIANT}]"):
        self.declare("TritonKernel", "double", source, variants)

    def build(self, archs="80,90a"):
        """The jobs that were compiled."""
        kernels = read_variant_lists([self.sources])
        project = Project("demo", f"1.0+{FLAVOUR.name}", kernels, strict=True)
        builder = Builder(read_options(MATRIX, FLAVOUR.name, archs))
        compiled = builder.build(project, self.root / "work", self.output)
        return sorted(map(str, compiled))

    def assert_refused(self, message, archs="80,90a"):
        with pytest.raises(sp.BuildError, match=message):
            self.build(archs)
        assert not self.output.exists()


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


def test_the_translation_unit():
    kernel = CudaKernel("scale", "scale.cuh", list, fuse_multiply_add=True)
    variant = Variant("a", "out: *bf16 % 16, x: *const void, n: i64", {"T": "bf16", "kFast": True})
    assert translation_unit(kernel, "scale.cuh", [variant]).splitlines() == [
        '#include "scale.cuh"',
        "",
        "namespace sglang {",
        "template __global__ void scale<__nv_bfloat16, true>(__nv_bfloat16*, const void*, long);",
        "}",
    ]


def test_a_build_and_its_rebuilds(workspace):
    workspace.cuda()
    workspace.triton()
    assert len(workspace.build()) == 4
    pack = Pack(workspace.output)
    assert pack.manifest.compilers == {
        "nvcc": FLAVOUR.nvcc,
        "ptxas": FLAVOUR.nvcc,
        "triton": MATRIX.triton,
    }
    assert pack.unit("fill", "sm_90a").variants["small"].static_shared == 512
    blocks = [
        pack.unit("double", t).variants["all"].constants["BLOCK"] for t in ("sm_80", "sm_90a")
    ]
    assert blocks == [128, 256]

    os.utime(workspace.sources / "fill.cuh")
    assert workspace.build() == []
    workspace.write("../common/value.cuh", "constexpr float kValue = 2;")
    assert workspace.build("90a") == ["fill for sm_90a"]
    rebuilt = Pack(workspace.output).manifest.kernels["fill"]["sm_90a"]
    assert rebuilt != pack.manifest.kernels["fill"]["sm_90a"]
    assert not (workspace.output / "sm_80").exists()
    workspace.triton(DOUBLE.replace("2 *", "3 *"))
    assert workspace.build("90a") == ["double for sm_90a"]
    (workspace.root / "work/sm_90a/fill/sm_90a/fill.cubin").write_bytes(b"cut short")
    assert workspace.build("90a") == ["fill for sm_90a"]


def test_only_builder_code_that_can_change_a_unit_recompiles_it(workspace, monkeypatch):
    digest, edited = unit_cache._file_digest, set()
    monkeypatch.setattr(unit_cache, "_file_digest", lambda p: "" if p.name in edited else digest(p))
    workspace.cuda()
    workspace.build("90a")
    edited.add("pack_wheel.py")
    assert workspace.build("90a") == []
    edited.add("nvcc.py")
    assert workspace.build("90a") == ["fill for sm_90a"]


@pytest.mark.parametrize(
    "stray",
    [
        "__global__ void stray() {}",
        'namespace sglang { extern "C" __global__ void stray() {} }',
        "namespace sglang_too { __global__ void stray() {} }",
        "__device__ int stray;",
    ],
)
def test_a_symbol_outside_the_namespace(workspace, stray):
    workspace.cuda(FILL + stray)
    workspace.assert_refused(r"fill\.cuh: outside namespace sglang: .*stray", "90a")


def test_a_fault_in_one_targets_branch(workspace):
    branch = "#if __CUDA_ARCH__ == 800\n  static_assert(kShared < 0);\n#endif\n  __syncthreads();"
    workspace.cuda(FILL.replace("  __syncthreads();", branch))
    workspace.assert_refused(r"(?s)compiling fill for sm_80 .*static assertion failed")


def test_an_undeclared_hole_and_a_declared_one(workspace):
    workspace.cuda(variants=f"[{FILL_VARIANT}] if target.has_pdl else []")
    workspace.assert_refused(r"fill_variants\.py: .*fill/small is missing for sm_80")
    workspace.cuda(variants=f"[{FILL_VARIANT} if target.has_pdl else Excluded('small', ' ')]")
    workspace.assert_refused("exclusion for sm_80 gives no reason")
    workspace.cuda(variants=f"[{FILL_VARIANT} if target.has_pdl else Excluded('small', 'no PDL')]")
    workspace.build()
    assert Pack(workspace.output).unit("fill", "sm_80").excluded == {"small": "no PDL"}


def test_too_much_shared_memory_for_one_target(workspace):
    workspace.cuda(variants=f"[{FILL_VARIANT[:-1]}, dynamic_shared=166_500)]")
    workspace.assert_refused(
        r"fill_variants\.py: fill/small for sm_80: it needs 167012 bytes .* has 166912: use smaller"
    )


def test_a_manifest_that_disagrees_with_its_cubin(workspace, monkeypatch):
    workspace.cuda(variants=f"[{FILL_VARIANT[:-1]}, threads=256)]")
    workspace.assert_refused("threads: the manifest says 256, the cubin allows at most 128", "90a")

    workspace.cuda()
    to_json = builder_module.to_json

    def drop_a_parameter(record):
        for name, entry in getattr(record, "variants", {}).items():
            record.variants[name] = replace(entry, params=entry.params[1:])
        return to_json(record)

    monkeypatch.setattr(builder_module, "to_json", drop_a_parameter)
    workspace.assert_refused("fill/small for sm_90a: parameter layout", "90a")


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        ('[Variant("a", "out: *fp32, count: i64", {"kShared": 128})]', "no instance of function"),
        ('[Variant("a", "out: float*")]', r"cannot read the parameter 'out: float\*'"),
        ('[Variant("../a", "")]', "not a usable name"),
        ('[Variant("a", ""), Variant("a", "")]', "declared 2 times"),
        ('[Variant("a", "", threads=100)]', "multiple of 32"),
        ('[Variant("a", "", pdl=True)]', "sm_80 has no PDL"),
        ('[Variant("a", "", {"T": "int>(); evil<"})]', "cannot be a template argument"),
    ],
)
def test_wrong_cuda_declarations(workspace, variants, message):
    workspace.cuda(variants=variants)
    workspace.assert_refused(message, "80")


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        ('[Variant("a", "y: *fp32", {"BLOCK": 128})]', r"the kernel takes \(x, BLOCK\).*Give each"),
        ('[Variant("a", "x: *fp32, BLOCK: i32")]', "BLOCK is a tl.constexpr: move it"),
        ('[Variant("a", "x: *fp32", {"BLOCK": 100})]', "variant a:.*power of 2"),
        ('[Variant("a", "x: *fp32", {"BLOCK": 8}, options={"fast": 1})]', "no option fast; it has"),
        ('[Variant("a", "x: *fp32", {"BLOCK": 8}, options={"num_warps": 1})]', "write threads="),
        ('[Variant("a", "x: *fp32", {"BLOCK": 8}, threads=96)]', "power of two"),
        ('[Variant("a", "x: *fp32", {"x": 8})]', "x is given twice"),
        ('[Variant("a", "x: *fp32", {"BLOCK": [8]})]', "write a Triton value as text"),
        ('[Variant("a", "x: *fp32", block=8)]', "line 2: TypeError: .*'block'"),
        ('[{"BLOCK": 8}]', r"is no variant: write Variant\("),
        ("[]", "list at least one"),
        ('[Variant("a", "x: *fp32", {"BLOCK": 8}, options={"num_ctas": 2})]', "write cluster="),
        ('[Variant("a", "x: *fp32", {"BLOCK": 8}, cluster=(2, 2))]', "tuple of 1 to 1 sizes"),
        ('[Variant("a", "x: tensormap", {"BLOCK": 8})]', "needs a CUDA kernel"),
    ],
)
def test_wrong_triton_declarations(workspace, variants, message):
    workspace.triton(variants=variants)
    workspace.assert_refused(rf"(?s)double_variants\.py: kernel 'double': .*{message}", "90a")


def test_a_heuristic_that_needs_triton_is_refused_by_name(workspace):
    heuristics = '@triton.heuristics({"BLOCK": lambda _: triton.runtime.driver})\n@triton.jit'
    workspace.triton(DOUBLE.replace("@triton.jit", heuristics))
    workspace.assert_refused("the heuristic for BLOCK uses triton.runtime", "90a")


def test_a_triton_kernel_past_its_targets_shared_memory(workspace):
    body = """
    at = x + tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for step in range(64):
        total = tl.dot(tl.load(at + step * 256), tl.load(at + step * 512), total)
    tl.store(at, total)
"""
    source = DOUBLE[: DOUBLE.index("\n    at =")] + body
    workspace.triton(source, '[Variant("all", "x: *fp16 % 16", {"BLOCK": 128}, threads=256)]')
    workspace.assert_refused(r"double/all for sm_86: it needs \d+ bytes of shared memory", "86")
    workspace.build("90a")
    assert Pack(workspace.output).unit("double", "sm_90a").variants["all"].dynamic_shared > 2**16


def test_a_users_cuda_must_be_the_flavours(workspace, monkeypatch):
    own = toolchain.cuda_toolchain(MATRIX, FLAVOUR).root
    (workspace.root / "bin").mkdir()
    for tool in ("nvcc", "ptxas"):
        (workspace.root / "bin" / tool).write_text("#!/bin/sh\necho release 11.8, V11.8.89")
        (workspace.root / "bin" / tool).chmod(0o755)
    workspace.cuda()
    monkeypatch.setenv("SGL_PREBUILT_CUDA_HOME", str(workspace.root))
    workspace.assert_refused(rf"needs CUDA {FLAVOUR.cuda}, but .*nvcc is 11\.8\.89")

    monkeypatch.setenv("SGL_PREBUILT_CUDA_HOME", str(own))
    monkeypatch.setenv("SGL_PREBUILT_CACHE", str(workspace.root / "cache"))
    assert workspace.build("90a") == ["fill for sm_90a"]
    assert not (workspace.root / "cache").exists()


def test_an_unknown_target():
    with pytest.raises(sp.BuildError, match="has no target sm_90; it has sm_75, sm_80, "):
        select_targets(FLAVOUR, "80 90")


def test_any_target_from_any_host():
    flavour = MATRIX.flavours["cu129"]
    assert [t.name for t in select_targets(flavour, "89,121a,sm_87")] == [
        "sm_87",
        "sm_89",
        "sm_121a",
    ]


def test_a_recorded_gpu_that_the_flavour_cannot_serve_is_named(capsys):
    assert select_targets(MATRIX.flavours["cu126"], gpus=[86, 100])
    (warning,) = capsys.readouterr().err.splitlines()
    assert "sm_100, because it needs a flavour of CUDA 12.8 or later" in warning


def pack_files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


def test_concurrent_builds_and_a_killed_one_share_a_cache(workspace, tmp_path_factory):
    elsewhere = Workspace(tmp_path_factory.mktemp("elsewhere"))
    for place in (workspace, elsewhere):
        place.cuda()
        place.triton()
    elsewhere.build()

    def start(output):
        command = [
            *(sys.executable, "-m", "sgl_prebuilt.build", "pack", "--name=demo", "--strict"),
            *(f"--version=1.0+{FLAVOUR.name}", f"--project={workspace.root}"),
            *(f"--work={workspace.root / 'work'}", f"--package-folder={workspace.root / output}"),
            f"--kernels={workspace.sources}",
        ]
        environment = {
            **os.environ,
            "SGL_PREBUILT_ARCHS": "80,90a",
            "CMAKE_BUILD_PARALLEL_LEVEL": "1",
        }
        return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)

    with start("killed") as doomed:
        assert doomed.stderr.readline().startswith("[1/4]")
        survivors = [start("first"), start("second")]
        doomed.kill()
    for survivor, output in zip(survivors, ("first", "second"), strict=True):
        _, log = survivor.communicate()
        assert survivor.returncode == 0, log
        assert pack_files(workspace.root / output / "_pack") == pack_files(elsewhere.output)
    assert not (workspace.root / "killed").exists()


def test_an_interrupted_fetch_starts_afresh(tmp_path, monkeypatch):
    monkeypatch.setenv("SGL_PREBUILT_CACHE", str(tmp_path))

    def install(name, path):
        path.mkdir()
        (path / name).touch()
        if name == "partial":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        toolchain.fetch_once("tool", partial(install, "partial"))
    for name in ("whole", "again"):
        folder = toolchain.fetch_once("tool", partial(install, name))
    assert [path.name for path in folder.glob("[a-z]*")] == ["whole"]


@pytest.mark.timeout(60)
def test_a_fetched_toolchain_does_not_wait_for_another_download(tmp_path, monkeypatch):
    monkeypatch.setenv("SGL_PREBUILT_CACHE", str(tmp_path))
    fetched = toolchain.fetch_once("tool", Path.mkdir)
    with locked(tmp_path):
        assert toolchain.fetch_once("tool", Path.mkdir) == fetched

"""The examples for hatchling, setuptools and scikit-build-core, built in isolation."""

import importlib.metadata
import platform
import re
import shutil
import sys
import zipfile

import pytest

import sgl_prebuilt as sp
from sgl_prebuilt.build.toolchain import triton_toolchain
from sgl_prebuilt.pack.locate import open_pack
from support import commands
from support.frontends import commit, copy_example, edit, names_in
from support.triton_programs import report

pytestmark = pytest.mark.toolchain
#: Each example's package, and its wheel.
EXAMPLES = {
    "kernel_project": ("example_kernels", "example_kernels-1.0.0-py3-none-any"),
    "setuptools_project": ("layer_ops", "example_layers-1.4.0-py3-none-any"),
    "cmake_project": ("series_ops", f"example_series-2.5.0-cp310-abi3-linux_{platform.machine()}"),
}


def checkout(example, folder):
    project = copy_example(example, folder / "a b")
    (project / ".gitignore").write_text("/build/\n*.egg-info/\n__pycache__/\n")
    commit(project, "v2.5.0")
    return project


def kernels_of(wheel):
    return {name.partition("_a7d0")[0] for name in open_pack(wheel).manifest.kernels}


@pytest.mark.parametrize("frontend", ["pip", "uv"])
@pytest.mark.parametrize("example", EXAMPLES)
def test_each_example_builds_and_verifies(example, frontend, frontends, tmp_path):
    package, name = EXAMPLES[example]
    project = checkout(example, tmp_path)
    wheel = frontends.wheel(frontend, project)
    assert wheel.stem == name
    assert re.search(r"ok; [1-9]\d* compiled variants", commands.cli("verify", wheel).stdout)
    site = commands.unpack(wheel, tmp_path / "site")
    path = [site, triton_toolchain("3.6.0").path]  # which the example's recording was made with
    assert "not checked" not in commands.cli("verify", site / package, path=path).stdout
    assert commands.run("git", "status", "--porcelain", cwd=project).stdout == ""


@pytest.mark.parametrize(
    "example",
    [
        "setuptools_project",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("kernel_project", "cmake_project")
        ),
    ],
)
def test_an_editable_install_has_its_kernels(example, frontends, tmp_path):
    package, project = EXAMPLES[example][0], checkout(example, tmp_path)
    python = frontends.install_editable(project)
    code = f"import {package} as p, sgl_prebuilt.pack.locate as l; from pathlib import Path\n"
    code += "print(p.__file__, l.open_pack(Path(p.__file__)).manifest.targets)"
    triton = triton_toolchain("3.6.0").path
    printed = commands.run(python, "-W", "error::RuntimeWarning", "-c", code, path=[triton]).stdout
    assert printed.startswith(str(project)) and printed.endswith("['sm_90a']\n")
    assert commands.run("git", "status", "--porcelain", cwd=project).stdout == ""
    wheel = frontends.wheel("pip", project, SGL_PREBUILT_ARCHS="80")
    assert [name for name in names_in(wheel) if "sm_90a" in name] == []
    commands.cli("verify", wheel)


def test_the_hooks_use_the_builder_of_their_own_release(builder):
    with zipfile.ZipFile(builder) as archive:
        (name,) = [name for name in archive.namelist() if name.endswith("/METADATA")]
        required = re.findall(r"^Requires-Dist: (.+)", archive.read(name).decode(), re.M)
    assert required == [f"sgl-prebuilt[build]=={sp.__version__.partition('+')[0]}"]
    assert [name for name in names_in(builder) if "/sgl_prebuilt/" in name] == []


def test_a_projects_files_do_not_shadow_the_builders_imports(frontends, tmp_path):
    project = copy_example("kernel_project", tmp_path)
    (project / "sgl_prebuilt.py").write_text("raise SystemExit('shadowed')")
    assert kernels_of(frontends.wheel("uv", project, "--wheel")) == {"matmul", "softmax"}


def test_declared_and_recorded_kernels_in_one_wheel(frontends, tmp_path, driver):
    project = copy_example("setuptools_project", tmp_path)
    shutil.copytree(commands.ROOT / "examples/cmake_project/kernels", project / "kernels")
    wheel = frontends.wheel("build", project)
    assert kernels_of(wheel) == {"horner", "_swish_gate"}
    workload = project / "workload.py"
    edit(
        workload,
        "torch.testing.assert_close(swish_gate(gate, value), ",
        "(swish_gate(gate, value), ",
    )
    path = [
        commands.unpack(wheel, tmp_path / "site"),
        triton_toolchain("3.6.0").path,
        commands.TESTS,
    ]
    program = "-m", "support.python_on_fake_gpu", workload, "1001", "77"
    result = report(commands.python(*program, path=path, env={"LIBCUDA": str(driver)}))
    assert (len(result["served"]), result["jit"], result["timings"]) == (4, [], 0)


def test_cmake_builds_and_installs_kernels_that_the_settings_leave_out(frontends, tmp_path):
    project = copy_example("cmake_project", tmp_path / "a b")
    with (project / "pyproject.toml").open("a") as file:
        file.write('build-dir = "kept"\nbuild.targets = ["_taylor"]\ninstall.components = ["own"]')
    edit(project / "CMakeLists.txt", "series_ops)", "series_ops COMPONENT own)")
    first = open_pack(frontends.wheel("uv", project, "--wheel")).manifest.kernels
    edit(project / "kernels/horner_variants.py", "multiply_add=True", "multiply_add=False")
    wheel = frontends.wheel("uv", project, "--wheel")
    assert open_pack(wheel).manifest.kernels != first
    commands.cli("verify", wheel)


OWN_BUILD = """
from setuptools import setup
from setuptools.command.build import build
setup(cmdclass={"build": type("build", (build,), {"run": lambda s: s.run_command("build_py")})})
"""


def test_setuptools_with_its_own_build_command_and_headers_elsewhere(frontends, tmp_path):
    project = copy_example("setuptools_project", tmp_path)
    (project / "setup.py").write_text(OWN_BUILD)
    edit(project / "pyproject.toml", 'recordings = "kernels.lock"', "")
    shutil.copytree(commands.ROOT / "examples/cmake_project/kernels", project / "kernels")
    for file in ("include/extra.h", "src/layer_ops/inner/__init__.py"):
        (project / file).parent.mkdir()
        (project / file).touch()
    with (project / "kernels/horner.cu").open("a") as file:
        file.write('#include "extra.h"\n')
    edit(project / "kernels/horner_variants.py", "fuse_", "include_dirs=['../include'], fuse_")
    assert kernels_of(frontends.wheel("uv", project)) == {"horner"}

    for package in ("layer_ops", "layer_ops.inner"):
        edit(project / "pyproject.toml", '"layer_ops"', f'"{package}"')
        names = names_in(frontends.wheel("uv", project, "--wheel"))
    assert [n for n in names if "manifest" in n] == ["layer_ops/inner/_pack/manifest.json"]


def test_hatchling_runs_a_variant_list_once(frontends, tmp_path):
    project, runs = copy_example("kernel_project", tmp_path), tmp_path / "runs"
    with (project / "kernels/softmax_variants.py").open("a") as file:
        file.write(f"with open({str(runs)!r}, 'a') as log: log.write('ran ')\n")
    frontends.wheel("uv", project, "--wheel")
    assert runs.read_text() == "ran "


def test_a_label_in_the_version_chooses_the_flavour(frontends, tmp_path):
    project = copy_example("kernel_project", tmp_path)
    edit(project / "pyproject.toml", '"1.0.0"', '"1.0.0+cu126torch2.8"')
    refusal = frontends.run("uv", project, status=1, SGL_PREBUILT_CUDA="cu129")
    assert "the version is 1.0.0+cu126torch2.8, but the flavour is cu129" in refusal.stderr
    assert open_pack(frontends.wheel("uv", project)).manifest.flavour == "cu126"


@pytest.mark.parametrize(
    ("example", "file", "old", "new", "complaint"),
    [
        ("kernel_project", "kernels/softmax.py", "tl.exp(", "tl.epx(", "softmax.*epx"),
        ("kernel_project", "pyproject.toml", "prebuilt]\n", "prebuilt]\narchs = 1", "move archs"),
        ("setuptools_project", "pyproject.toml", '"layer_ops"', '"other"', "no package other"),
        ("setuptools_project", "pyproject.toml", "package =", "label = true\npackage =", "backend"),
        ("cmake_project", "CMakeLists.txt", "PACKAGE series", "PACKET series", "not take PACKET"),
        ("cmake_project", "CMakeLists.txt", "PACKAGE series", "PACKAGE serial", "Correct PACKAGE"),
        (
            "cmake_project",
            "pyproject.toml",
            "[tool.setuptools_scm]",
            "[tool.sgl-prebuilt]\npackage = 'other'\n[tool.setuptools_scm]",
            "PACKAGE is series_ops, but .* is other",
        ),
    ],
)
def test_a_mistake_fails_the_build(frontends, tmp_path, example, file, old, new, complaint):
    project = copy_example(example, tmp_path)
    edit(project / file, old, new)
    assert re.search(complaint, frontends.run("uv", project, status=1).stderr, re.S)


ON_A_GPU = {
    "kernel_project": "from example_kernels import *; same(softmax(x), x.softmax(-1))",
    "cmake_project": "from series_ops import exp; same(exp(x / 4), (x / 4).exp())",
    "setuptools_project": "from layer_ops import swish_gate; x = x.half()\n"
    "same(swish_gate(x, x), (torch.nn.functional.silu(x.float()) * x).half())",
}


@pytest.mark.gpu
@pytest.mark.parametrize("example", EXAMPLES)
def test_each_example_runs_and_compiles_nothing(example, frontends, tmp_path):
    triton = importlib.metadata.version("triton")
    if example == "setuptools_project" and triton != "3.6.0":
        pytest.skip("its recording is for Triton 3.6.0")
    wheel = frontends.wheel("pip", checkout(example, tmp_path), SGL_PREBUILT_TRITON=triton)
    start = "import torch; from torch.testing import assert_close as same\n"
    start += "x = torch.randn(37, 333).cuda()\n"
    cache, site = tmp_path / "cache", commands.unpack(wheel, tmp_path / "site")
    env = {"TRITON_CACHE_DIR": str(cache), "PATH": ""}
    commands.run(sys.executable, "-c", start + ON_A_GPU[example], path=[site], env=env)
    assert not cache.exists()

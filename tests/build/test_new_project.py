"""The project that `new` writes, with the standard tools."""

import pytest

from sgl_prebuilt.build.toolchain import triton_toolchain
from sgl_prebuilt.pack.flavours import load_matrix
from support import commands
from support.frontends import edit, names_in

pytestmark = pytest.mark.toolchain


def new(folder, language="triton"):
    commands.cli("new", folder / "my-kernels", "--language", language)
    return folder / "my-kernels"


@pytest.mark.parametrize(
    ("frontend", "language", "variants"),
    [("pip", "triton", 6), ("build", "triton", 6), ("uv", "cuda", 3)],
)
def test_each_frontend_builds_it(frontends, tmp_path, frontend, language, variants):
    wheel = frontends.wheel(frontend, new(tmp_path, language))
    assert wheel.name == "my_kernels-0.1.0-py3-none-any.whl"
    assert f"ok; {variants} compiled variants" in commands.cli("verify", wheel).stdout


@pytest.mark.slow
def test_its_tests_pass_in_an_editable_install_and_can_fail(frontends, tmp_path):
    project = new(tmp_path)
    command = frontends.install_editable(project), "-m", "pytest", "-q"
    options = {"cwd": project, "path": [triton_toolchain(load_matrix().triton).path]}
    options["env"] = {"CUDA_VISIBLE_DEVICES": ""}
    assert "7 passed, 9 skipped" in commands.run(*command, **options).stdout
    edit(project / "kernels/scale.py", "factor, at < count)", "factor, at <= count)")
    assert "6 failed" in commands.run(*command, status=1, **options).stdout


def test_the_label_can_be_left_off(tmp_path):
    project = new(tmp_path)
    by_option = commands.build(project, "--no-label", output=tmp_path / "option")
    edit(project / "pyproject.toml", "kernels =", "label = false\nkernels =")
    by_setting = commands.build(project, output=tmp_path / "setting")
    assert by_option.name == by_setting.name == "my_kernels-0.1.0-py3-none-any.whl"


def test_a_package_with_any_name(tmp_path):
    project = new(tmp_path)
    (project / "src/acme").mkdir(parents=True)
    (project / "my_kernels").rename(project / "src/acme/FastOps")
    edit(project / "pyproject.toml", "kernels =", "package = 'acme.FastOps'\nkernels =")
    wheel = commands.build(project, output=tmp_path)
    assert "acme/FastOps/_pack/manifest.json" in names_in(wheel)
    commands.cli("verify", commands.unpack(wheel, tmp_path / "site") / "acme/FastOps")


def test_pack_only_serves_a_backend_with_no_hook(frontends, tmp_path):
    project = new(tmp_path)
    (project / "pyproject.toml").write_text(
        '[build-system]\nrequires = ["flit_core"]\nbuild-backend = "flit_core.buildapi"\n'
        '[project]\nname = "my-kernels"\ndynamic = ["version"]\ndescription = ""\n'
    )
    edit(project / "my_kernels/__init__.py", "kernels =", '__version__ = "3.1"\nkernels =')
    for archs in ("80", "90a"):
        result = commands.cli("build", project, "--pack-only", "--archs", archs)
    assert result.stdout.strip() == str(project / "my_kernels/_pack")
    assert 'add "sgl-prebuilt>=' in result.stderr
    wheel = frontends.wheel("uv", project)
    assert wheel.name.startswith("my_kernels-3.1-")
    assert "ok; 6 compiled variants" in commands.cli("verify", wheel).stdout


def test_pack_only_keeps_what_is_not_a_pack_and_the_old_pack_on_failure(tmp_path):
    project = new(tmp_path)
    build = "build", project, "--pack-only", "--archs", "90a"
    pack = project / "my_kernels/_pack"
    pack.mkdir()
    (pack / "notes.txt").write_text("mine")
    assert "rename it" in commands.cli(*build, status=1).stderr
    pack.rename(project / "notes")
    commands.cli(*build)
    before = (pack / "manifest.json").read_bytes()
    edit(project / "kernels/scale.py", "tl.load", "tl.lead")
    commands.cli(*build, status=1)
    assert (pack / "manifest.json").read_bytes() == before

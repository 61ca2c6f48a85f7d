"""Only some Pythons can install Triton. The others are told so before anything is fetched."""

import re
import shutil
import subprocess
import sys

import pytest

from sgl_prebuilt.build import toolchain
from sgl_prebuilt.build.wheel.new_project import write_project
from sgl_prebuilt.cli import main
from sgl_prebuilt.pack.flavours import load_matrix
from support.commands import ROOT

PINNED = load_matrix().triton
PYPROJECT = (ROOT / "pyproject.toml").read_text()


def pretend_to_be(minor):
    return f"import sys; sys.version_info = (3, {minor}, 0, 'final', 0)"


@pytest.mark.parametrize(("minor", "triton"), [(10, "3.9.0"), (15, "3.6.0"), (16, "3.9.0")])
def test_build_refuses_before_it_fetches(tmp_path, monkeypatch, capsys, minor, triton):
    write_project(tmp_path, "demo", "triton")
    monkeypatch.setattr(toolchain, "fetch_once", lambda name, _: pytest.fail(f"fetched {name}"))
    monkeypatch.setattr(toolchain.importlib.metadata, "distributions", lambda name: [])
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, minor, 0, "final", 0))
        status = main(["build", str(tmp_path), "--triton", triton, "-o", str(tmp_path / "dist")])
    error = capsys.readouterr().err
    assert status == 1 and f"Python 3.{minor} cannot build with Triton {triton}" in error
    assert "such as python3.12" in error


def test_make_refuses_before_it_makes_an_environment(tmp_path):
    for name in ("wheels", "python/sgl_prebuilt/build"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    python = tmp_path / "python3.10"
    run_script = "import runpy; sys.argv.pop(0); runpy.run_path(sys.argv[0], None, '__main__')"
    runner = f"{pretend_to_be(10)}; {run_script}"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -c "{runner}" "$@"\n')
    python.chmod(0o755)
    command = ["make", "run", f"PYTHON={python}", "TRITON=3.9.0"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode and "Python 3.10 cannot build with Triton 3.9.0" in result.stderr
    assert "Run: make run PYTHON=python3.12" in result.stderr
    assert not (tmp_path / ".venv").exists()


def load_backend(minor):
    """As pip would, but as that Python, and short of importing scikit-build-core."""
    (backend,) = re.findall(r'^build-backend = "(.+)"', PYPROJECT, re.M)
    stand_in = "sys.modules['scikit_build_core.build'] = type(sys)('stand_in')"
    code = f"{pretend_to_be(minor)}; {stand_in}; import {backend}"
    return subprocess.run(
        [sys.executable, "-B", "-c", code],
        cwd=ROOT / "wheels",
        env={},
        capture_output=True,
        text=True,
    )


def test_pip_refuses_as_it_loads_the_backend():
    assert f"Python 3.10 cannot build with Triton {PINNED}" in load_backend(10).stderr


def test_the_release_is_built_by_pythons_that_can():
    minors = re.findall(r'^build = "cp3(\d+)-', PYPROJECT, re.M)
    assert len(minors) == 1 and 'wheel.py-api = "cp310"' in PYPROJECT
    for workflow in ROOT.glob(".github/workflows/*.yml"):
        minors += re.findall(r'python-version: "3\.(\d+)"', workflow.read_text())
    assert [minor for minor in set(minors) if load_backend(minor).returncode] == []
    assert load_backend(99).returncode, "the pinned Triton's Pythons are not listed"

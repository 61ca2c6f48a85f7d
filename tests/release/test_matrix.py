"""The matrix and the version are each stated once, and everything else reads them."""

import json
import subprocess
import sys
import tarfile

import pytest

import sgl_prebuilt as sp
from sgl_prebuilt.pack.flavours import load_matrix
from sgl_prebuilt.pack.targets import TARGETS
from wheels.audit import ROOT

MATRIX, RELEASE = load_matrix(), sp.__version__.split("+")[0]


def ask(*arguments):
    return subprocess.run(
        [sys.executable, ROOT / "wheels/matrix.py", *arguments], capture_output=True, text=True
    )


def test_the_matrix_is_consistent():
    assert load_matrix(ROOT / "wheels/flavours.json") == MATRIX
    for flavour in MATRIX.flavours.values():
        assert flavour.nvcc.startswith(f"{flavour.cuda}.") and flavour.torch_index.endswith(
            flavour.name
        )
        assert flavour.targets.keys() == MATRIX.cpus.keys()
        assert {
            target for targets in flavour.targets.values() for target in targets
        } <= TARGETS.keys()


def test_what_the_workflow_reads():
    outputs = dict(
        line.split("=") for line in ask("github", "--tag", f"v{RELEASE}").stdout.splitlines()
    )
    builds = json.loads(outputs["builds"])
    assert len(builds) == 8 and json.loads(outputs["flavours"]) == [
        "cu126",
        "cu128",
        "cu129",
        "cu130",
    ]
    assert {build["cpu"] for build in builds if not build["has_run"]} == {"aarch64"}
    wrong = ask("github", "--tag", "v99")
    assert wrong.returncode and f"pyproject.toml has the version {RELEASE}" in wrong.stderr


@pytest.mark.toolchain
def test_the_sdist_is_untagged_and_whole(tmp_path):
    command = [sys.executable, "-m", "build", "--sdist", "--no-isolation", "-o", tmp_path, ROOT]
    subprocess.run(command, check=True, capture_output=True)
    with tarfile.open(tmp_path / f"sgl_prebuilt-{RELEASE}.tar.gz") as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    folders = ("cuda", "triton_aot", "wheels", "python")
    sources = (path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file())
    needed = {str(path.relative_to(ROOT)) for path in sources if path.suffix != ".pyc"}
    assert needed | {"CMakeLists.txt"} <= names
    assert not any(name.startswith(("build/", "dist/", ".venv/")) for name in names)

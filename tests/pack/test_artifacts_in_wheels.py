"""`verify` and `list` on a wheel that has artifacts."""

import json
import sys

import pytest

from sgl_prebuilt.pack import manifest
from support import commands
from support.artifacts import build, for_cpu, graph, library, module, write
from support.recordings import command, edit
from support.wheel_copy import WheelCopy

TAG = "cp312-cp312-manylinux_2_39_x86_64"


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("SGL_PREBUILT_CACHE", str(tmp_path / "cache"))


def sample(torch="2.11.0+cu129", flags="-O2", graphs=20):
    packages = {"torch": torch}
    fields = {"origin": "FlashInfer", "gpus": [90], "inputs": {"flags": flags}, "rpath": "/opt/a"}
    return [
        module("sampling", "GLIBC_2.34", "GLIBCXX_3.4.32", packages=packages, **fields),
        module("stub", python="cp312"),
        *(graph(f"graph{n}", packages=packages, gpus=[80 + n % 2 * 10]) for n in range(graphs)),
    ]


@pytest.fixture
def built(tmp_path, capsys):
    return build(capsys, write(tmp_path / "kernels.lock", *sample()))[0]


def rename(tag):
    return lambda copy: setattr(copy, "name", copy.name.replace(TAG, tag))


def retag(tag):
    return lambda copy: copy.replace("/WHEEL", TAG.encode(), tag.encode())


def require(text):
    return lambda copy: copy.replace("/METADATA", b"torch==2.11.0", text.encode())


def add_library(copy):
    copy.files["recorded_kernels/_pack/artifacts/0/other.so"] = for_cpu(library(), "x86_64")


@pytest.mark.parametrize(
    ("tamper", "complaint"),
    [
        (rename("py3-none-any"), "the file name has the tag py3-none-any, but Python cp312 is"),
        (rename("cp312-none-any"), "but manylinux_2_28_x86_64 is needed by stub"),
        (rename(TAG.replace("39", "35")), "2_39_x86_64 (for GLIBCXX_3.4.32) is needed by sampling"),
        (rename(f"{TAG}.manylinux2014_x86_64"), "(for GLIBCXX_3.4.32, GLIBC_2.34)"),
        (rename("cp312-cp312-linux_x86_64"), "is needed by sampling"),
        (retag(TAG.replace("x86_64", "aarch64")), "WHEEL has the tag"),
        (retag(TAG.replace("-cp312", "-abi3")), "Python cp312 is needed by stub"),
        (retag(f"{TAG}\nTag: py3-none-any"), "Python cp312 is needed by stub"),
        (lambda copy: copy.replace("/WHEEL", b"Tag:", b"Bag:"), "WHEEL has no tag"),
        (require("numpy"), "not require torch==2.11.0, which is needed by graph0, graph1, graph10"),
        (require("torch>=2.11.0"), "does not require torch==2.11.0"),
        (require("torch==2.11.0; os_name == 'nt'"), "does not require torch==2.11.0"),
        (lambda copy: copy.replace("/stub.so", b"call_", b"Call_"), "stub.so: its SHA-256"),
        (lambda copy: copy.files.pop(copy.path_of("/entry")), "entry: it is missing"),
        (lambda copy: copy.replace("native.json", b'"cp312"', b'""'), "native.json: its SHA-256"),
        (add_library, "other.so needs libtvm_ffi.so"),
    ],
)
def test_tampering_behind_a_correct_record(built, capsys, tamper, complaint):
    tamper(copy := WheelCopy(built))
    assert complaint in command(capsys, "verify", copy.save(built.parent / "copy"), status=1)


def test_a_narrower_tag_is_still_true(built, capsys):
    copy = WheelCopy(built)
    for change in (rename, retag):
        change(TAG.replace("39", "41"))(copy)
    assert "ok; 0 compiled variants and 22 artifacts" in command(
        capsys, "verify", copy.save(built.parent / "copy")
    )


def test_what_pip_installed(tmp_path, capsys, monkeypatch):
    python = f"cp3{sys.version_info.minor}"
    lock = write(tmp_path / "a.lock", graph("a", python=python, packages={"x": "1"}))
    pip = ["-m", "pip", "install", "--no-deps", "--no-index", "--target", site := tmp_path / "site"]
    commands.python(*pip, build(capsys, lock)[0])
    package = site / "recorded_kernels"
    assert "x is not installed" in command(capsys, "verify", package, status=1)
    (info := tmp_path / "x-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: x\nVersion: 1\n")
    assert "and 1 artifact match" in commands.cli("verify", package, path=[tmp_path]).stdout
    assert "\na [" in command(capsys, "list", package)

    edit(next(site.glob("*.dist-info/METADATA")), "x==1", "x")
    assert "does not require x==1" in command(capsys, "verify", package, status=1)
    next(package.rglob("entry")).write_text("other")
    monkeypatch.syspath_prepend(site)
    (verdict,) = json.loads(command(capsys, "verify", "--json", status=1))["recordings"]
    assert "entry: its SHA-256" in verdict["problems"][0]


def test_list_shows_each_module_and_groups_the_rest(built, capsys):
    _, modules, _, graphs = command(capsys, "list", built).split("\n\n")
    size = f"{len(library('GLIBC_2.34', 'GLIBCXX_3.4.32', rpath='/opt/a')) / 1000:.1f} kB"
    assert modules.partition("] ")[2].splitlines() == [
        f"(from FlashInfer, {size}, for sm_90)",
        "  packages: torch 2.11.0+cu129",
        "  platform: manylinux_2_39_x86_64",
        "  symbol versions: GLIBCXX_3.4.32, GLIBC_2.34",
        "  libraries: libtvm_ffi.so",
        "  RPATH: /opt/a",
    ]
    assert graphs.startswith("20 artifacts (from Inductor, 0.1 kB, for sm_80, sm_90)")
    assert command(capsys, "list", built, "--kernel=Inductor").count("  file fx/entry: ") == 20
    (found,) = json.loads(command(capsys, "list", built, "--kernel=sam*", "--json"))["artifacts"]
    assert (found["kind"], found["needs"]["libraries"]) == ("native", ["libtvm_ffi.so"])
    assert "sampling, stub" in command(capsys, "list", built, "--kernel=nope", status=1)


def test_wheels_differ_as_their_recordings_do(built, tmp_path, capsys):
    (tmp_path / "new").mkdir()
    lock = write(tmp_path / "new/a.lock", *sample("2.12.0", "-O3", 22), module("extra"))
    lines = command(capsys, "list", build(capsys, lock)[0], "--against", built).splitlines()
    assert [line.rpartition("]")[2] for line in lines] == [
        ": packages: torch 2.11.0+cu129 -> torch 2.12.0",
        ": input flags: -O2 -> -O3",
        "Inductor: packages: torch 2.11.0+cu129 -> torch 2.12.0 (graph0 and 19 more)",
        "Inductor: artifact: absent -> present (graph20 and 1 more)",
        ": artifact: absent -> present",
    ]
    recordings = command(capsys, "list", lock, "--against", tmp_path / "kernels.lock")
    assert sorted(recordings.splitlines()) == sorted(lines)
    assert command(capsys, "list", built, "--against", built) == "no difference\n"


def test_a_release_that_knows_no_artifacts_refuses_the_pack(built, capsys, monkeypatch):
    monkeypatch.setattr(manifest, "FORMAT", 2)  # as in the releases that know no artifacts
    printed = command(capsys, "run", "--strict", "--pack", built, "--", "true", status=1)
    assert "pack format 4, and this release reads up to 2: upgrade" in printed

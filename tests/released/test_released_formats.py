"""Files as releases wrote them. They are never regenerated: every later release must open them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import sgl_prebuilt as sp
from sgl_prebuilt.pack.audit import audit_pack
from sgl_prebuilt.pack.reader import Pack
from sgl_prebuilt.pack.summary import summarise
from sgl_prebuilt.pack.verify import verify_wheel
from sgl_prebuilt.recording import lockfile
from support import commands
from support.fake_tensors import on_gpu
from support.triton_programs import Machine, report

HERE = Path(__file__).parent
DEMO = HERE / "index-1/cu129/demo/demo-0.1.0+cu129-py3-none-any.whl"
#: Built from recording-1.lock, which is a recording of PROGRAMS under Triton 3.6.0.
RECORDED = HERE / "pack-2-recorded/recorded-0.4.13442324+cu129-py3-none-any.whl"
PROGRAMS = commands.TESTS / "compilers/triton/programs"


def test_pack_format_1_opens_whole():
    pack = Pack(HERE / "pack-1")
    assert audit_pack(pack) == []
    summary = summarise(pack)
    assert summary["format"] == 1
    assert summary["kernels"]["double"]["excluded"] == {"all": {"sm_80": "kept small"}}


@pytest.mark.fake_driver
def test_pack_format_1_launches(driver):
    x = on_gpu(torch.zeros(8))
    sp.load_kernels(HERE / "pack-1").double[(1,)](x, 8, BLOCK=128)
    assert driver.launches[0].params == [x.data_ptr(), 8, 0, 0]


def test_recording_format_1_opens_whole():
    path = HERE / "recording-1.lock"
    released, migrated = (
        json.loads(t) for t in (path.read_text(), lockfile.serialise(lockfile.read(path)))
    )
    for kernel in released["kernels"].values():
        for variant in kernel["variants"].values():
            variant["gpus"] = kernel["gpus"]
        for choice in kernel["choices"]:
            choice["timings"] = []
    section = {"version": released["triton"], "libraries": {}}
    section |= {name: released[name] for name in ("kernels", "sources")}
    assert migrated == {"format": 3, "triton": section}


@pytest.mark.fake_driver
def test_pack_format_2_verifies_and_launches(driver):
    assert verify_wheel(DEMO).problems == []
    x = on_gpu(torch.zeros(8))
    sp.load_kernels(DEMO).double[(1,)](x, 8)
    assert driver.launches[0].params == [x.data_ptr(), 8, 0, 0]


@pytest.mark.toolchain
def test_pack_format_2_from_a_recording_serves_its_program(tmp_path, driver):
    assert verify_wheel(RECORDED).problems == []
    site = commands.unpack(RECORDED, tmp_path / "site")
    machine = Machine(tmp_path, driver, "3.6.0")
    run = machine.app("run", "--strict", steps="usual tuned fp8", programs=PROGRAMS, path=[site])
    result = report(run)
    assert (result["jit"], result["timings"]) == ([], 0)
    assert [(launch["symbol"], launch["grid"]) for launch in result["served"]] == [
        *[("mix", [2, 1, 1])] * 2,
        ("mix", [64, 1, 1]),
        *[("product", [128, 1, 1])] * 2,
        ("copy", [1, 1, 1]),
    ]


def test_index_format_1_keeps_its_wheels_when_it_grows(tmp_path, wheel):
    released = HERE / "index-1"
    index = shutil.copytree(released, tmp_path / "index")
    commands.cli("index", wheel, DEMO, "-o", index)
    for path in (released / "cu129/demo").iterdir():
        assert (index / path.relative_to(released)).read_bytes() == path.read_bytes()
    assert "demo/" in (index / "cu129/index.html").read_text()


@pytest.mark.toolchain
@pytest.mark.parametrize(("language", "variants"), [("triton", 6), ("cuda", 3)])
def test_a_project_that_0_2_wrote_still_builds(tmp_path, language, variants):
    project = commands.unpack(HERE / "projects-0.2.0.zip", tmp_path) / language
    wheel = commands.build(project, "--cuda", commands.FLAVOUR, output=tmp_path)
    assert wheel.name == f"released-0.1.0+{commands.FLAVOUR}-py3-none-any.whl"
    assert f"ok; {variants} compiled variants" in commands.cli("verify", wheel).stdout

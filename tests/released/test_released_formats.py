"""Files as releases wrote them. They are never regenerated: every later release must open them."""

from pathlib import Path

import pytest
import torch

import sgl_prebuilt as sp
from sgl_prebuilt.pack.audit import audit_pack
from sgl_prebuilt.pack.reader import Pack
from sgl_prebuilt.pack.summary import summarise
from sgl_prebuilt.recording import lockfile
from support.fake_tensors import on_gpu

HERE = Path(__file__).parent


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
    assert lockfile.serialise(lockfile.read(path), indent=1) + "\n" == path.read_text()

import json

from sgl_prebuilt.cli import main
from sgl_prebuilt.pack.reader import installed_pack


def test_every_kernel_and_its_constants_are_shown(capsys):
    assert main(["list"]) == 0
    text = capsys.readouterr().out
    assert all(f"\n{kernel} (" in text for kernel in installed_pack().manifest.kernels)
    assert "kMaxSplits: 64" in text and "fast_math: False" in text


def test_one_kernel_as_json(capsys):
    assert main(["list", "--kernel", "kv_store", "--json"]) == 0
    kernels = json.loads(capsys.readouterr().out)["kernels"]
    assert list(kernels) == ["kv_store"]
    assert kernels["kv_store"]["variants"]["bytes16"]["sm_90a"]["constants"]["kBytes"] == 16


def test_an_unknown_kernel(capsys):
    assert main(["list", "--kernel", "nope"]) == 1
    assert "no kernel 'nope'; there are " in capsys.readouterr().err

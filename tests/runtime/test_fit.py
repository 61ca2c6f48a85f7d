"""Which code a device gets, and what is said when the pack, the GPU and the driver do not fit."""

import ctypes.util
import json
import shutil

import pytest
import torch

import sgl_prebuilt as sp
from sgl_prebuilt import _version
from sgl_prebuilt.pack.manifest import FORMAT
from sgl_prebuilt.pack.reader import Pack, installed_pack
from sgl_prebuilt.runtime import device as device_module
from support.fake_tensors import on_gpu

pytestmark = pytest.mark.fake_driver
SERVED_BY = {
    80: "sm_80",
    86: "sm_80",
    89: "sm_80",
    90: "sm_90a",
    100: "sm_100a",
    103: "sm_103a",
    120: "sm_120a",
}


def call_rmsnorm(ordinal=0):
    return sp.rmsnorm(on_gpu(torch.ones(2, 64), ordinal), on_gpu(torch.ones(64), ordinal))


def use_copy_of_pack(folder, **manifest_changes):
    copy = shutil.copytree(installed_pack().root, folder / "pack")
    manifest = json.loads((copy / "manifest.json").read_text())
    (copy / "manifest.json").write_text(json.dumps({**manifest, **manifest_changes}))
    device_module.installed_pack = lambda: Pack(copy)
    return copy


def test_each_device_of_one_machine_gets_its_own_target(driver):
    shipped = installed_pack().manifest.targets
    expected = {chip: target for chip, target in SERVED_BY.items() if target in shipped}
    driver.capabilities = list(expected)
    for ordinal in range(len(expected)):
        call_rmsnorm(ordinal)
    assert [launch.target for launch in driver.launches] == list(expected.values())


@pytest.mark.parametrize(
    ("chip", "shipped"), [(75, ["sm_80", "sm_90a"]), (100, ["sm_80", "sm_90a"]), (121, ["sm_120a"])]
)
def test_no_device_is_offered_code_for_another(driver, tmp_path, chip, shipped):
    use_copy_of_pack(tmp_path, targets=shipped)
    driver.capabilities = [chip]
    message = rf"rmsnorm: .* cuda:0 \(Fake GPU, sm_{chip}\): it ships {', '.join(shipped)}"
    with pytest.raises(sp.UnsupportedError, match=message):
        call_rmsnorm()
    assert driver.cubins == []


def test_a_kernel_missing_for_one_target(driver, tmp_path):
    kernels = installed_pack().manifest.kernels
    use_copy_of_pack(tmp_path, kernels={**kernels, "rmsnorm": {"sm_80": "0"}})
    with pytest.raises(sp.UnsupportedError, match=r"rmsnorm: .* sm_90\); it ships for sm_80"):
        call_rmsnorm()


def test_an_unshipped_variant_lists_the_shipped_ones(driver):
    with pytest.raises(sp.UnsupportedError, match=r"no kv_store/bytes3 .* has .*bytes16, bytes2"):
        device_module.installed_device(0).variant("kv_store", "bytes3")


def test_an_older_driver_of_the_same_major_version_is_accepted(driver, tmp_path):
    use_copy_of_pack(tmp_path, flavour="cu129")
    driver.version = 12020
    call_rmsnorm()
    assert len(driver.launches) == 1


def test_cu130_on_a_cuda_12_driver(driver, tmp_path):
    use_copy_of_pack(tmp_path, flavour="cu130", version="0.2.0+cu130")
    driver.version = 12080
    message = (
        r"CUDA 13\.0\+, but this one supports CUDA 12\.8.*driver 580.*sgl-prebuilt==0\.2\.0\+cu129"
    )
    with pytest.raises(sp.DriverError, match=message):
        call_rmsnorm()
    assert "cuInit" not in driver.calls


def test_no_driver():
    if ctypes.util.find_library("cuda"):
        pytest.skip("this machine has a driver")
    with pytest.raises(
        sp.DriverError, match=r"no NVIDIA driver was found.*Install NVIDIA driver 5"
    ):
        call_rmsnorm()


@pytest.mark.parametrize("file", ["sm_90a/rmsnorm.cubin", "sm_90a/rmsnorm.json", "manifest.json"])
@pytest.mark.parametrize("damage", ["flipped", "truncated", "deleted"])
def test_a_damaged_pack_never_reaches_the_driver(driver, tmp_path, file, damage):
    path = use_copy_of_pack(tmp_path) / file
    data = path.read_bytes()
    path.unlink()
    if damage != "deleted":
        path.write_bytes(data[:-40] if damage == "truncated" else data[:-1] + b"\xff")
    with pytest.raises(sp.PackError, match=rf"rmsnorm: damaged pack: .*{file}"):
        call_rmsnorm()
    assert driver.cubins == []


def test_a_stale_pack(driver):
    _version.__version__ = "9.0.0+cu129"
    with pytest.raises(sp.PackError, match=r"stale pack: .* the Python code is 9\.0\.0"):
        call_rmsnorm()
    assert driver.calls == []


def test_a_pack_of_a_later_format(driver, tmp_path):
    use_copy_of_pack(tmp_path, format=FORMAT + 1, novelty=True)
    with pytest.raises(sp.PackError, match=rf"pack format {FORMAT + 1}.*upgrade sgl-prebuilt"):
        call_rmsnorm()
    assert driver.calls == []

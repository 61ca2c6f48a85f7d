"""The wheel as a file, and under other interpreters."""

import io
import os
import platform
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

import sgl_prebuilt as sp
from support.wheel_copy import WheelCopy
from wheels.audit import MAX_WHEEL_BYTES, ROOT, leaked_paths

# No torch here: any object with these attributes is a tensor to the launcher.
LAUNCH_WITHOUT_TORCH = """
import sys
from collections import namedtuple
from support.fake_driver import FakeDriver
from sgl_prebuilt import _launcher
from sgl_prebuilt.pack.reader import installed_pack

class Tensor:
    is_cuda, dtype, shape = True, "bf16", (4,)
    stride, data_ptr, get_device = (lambda _: (1,)), (lambda _: 4096), (lambda _: 0)

driver, pack = FakeDriver(sys.argv[1]), installed_pack()
Layout = namedtuple("Layout", "position dtype shape strides alignment offset")
_launcher.configure(Layout, tuple, {"bf16": 1040}, {1040: "bf16"}, None, lambda _: 9)
_launcher.register_tensor_type(Tensor, None)
entry = pack.unit("moe_sum", "sm_90a").variants["bf16_vector"]
kind = lambda param: param.type[0].replace("*", "p")
params = tuple((p.name, kind(p), p.bits, 1, p.offset, None) for p in entry.params)
library = _launcher.load_library(pack.cubin(entry), "")
settings = 64, 0, (1, 1, 1), False, False, True, 0
variant = _launcher.load_variant(library, entry.symbol, "", 0, settings, params)
rest = {param[0]: value for param, value in zip(params[1:], (None, None, 1, 2, 3, 4, 5, 6, 0.0))}
plan = lambda device, given: (((variant, given[0].shape, {"out": given[0], **rest}, None),), 0)
assert _launcher.make_dispatcher("T", plan)(Tensor())
print(driver.launches[0].grid, driver.launches[0].stream, driver.launches[0].params)
"""


def interpreters():
    """Every Python from 3.10 that PATH or pyenv offers, by version."""
    folders = [*map(Path, os.get_exec_path()), *Path.home().glob(".pyenv/versions/*/bin")]
    found = {f"3.{sys.version_info.minor}": Path(sys.executable)}
    for path in (path for folder in folders for path in folder.glob("python3.1[0-9]")):
        if "shims" not in path.parts:
            found.setdefault(path.name.removeprefix("python"), path)
    return found


def test_the_name_and_size(wheel):
    assert re.fullmatch(r"\d+\.\d+\.\d+\+cu\d{3}", sp.__version__)
    tags = f"cp310-abi3-manylinux_2_28_{platform.machine()}"
    assert wheel.name == f"sgl_prebuilt-{sp.__version__}-{tags}.whl"
    assert wheel.stat().st_size < MAX_WHEEL_BYTES == 20_000_000


def test_the_builders_umask_does_not_reach_the_wheel(wheel, tmp_path):
    # As the build backend writes it: with no entries for folders.
    unaudited = WheelCopy(wheel).save(tmp_path)
    environment = {**os.environ, "SOURCE_DATE_EPOCH": "315532800"}
    command = [sys.executable, ROOT / "wheels/audit.py", unaudited, tmp_path / "out"]
    subprocess.run(command, env=environment, umask=0o077, check=True)
    with zipfile.ZipFile(tmp_path / "out" / wheel.name) as archive:
        folders = [member for member in archive.infolist() if member.is_dir()]
    assert {member.external_attr >> 16 & 0o777 for member in folders} == {0o755}
    with zipfile.ZipFile(wheel) as archive:
        assert {member.external_attr >> 16 & 0o777 for member in archive.infolist()} <= {
            0o644,
            0o755,
        }


def test_the_launcher_needs_glibc_alone(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = [name for name in archive.namelist() if ".so" in name]
        elf = ELFFile(io.BytesIO(archive.read(name)))
    tags = list(elf.get_section_by_name(".dynamic").iter_tags())
    needed = {tag.needed.split(".")[0] for tag in tags if tag.entry.d_tag == "DT_NEEDED"}
    assert "libc" in needed
    assert needed <= {"libc", "libm", "libdl", "libpthread", "ld-linux-x86-64", "ld-linux-aarch64"}
    assert not [tag for tag in tags if tag.entry.d_tag in ("DT_RPATH", "DT_RUNPATH")]


def test_no_build_path(wheel, tmp_path):
    assert leaked_paths(wheel, [ROOT, Path.home()]) == []
    with zipfile.ZipFile(tmp_path / "leaky.whl", "w") as archive:
        archive.writestr("a/_pack/k.cubin", f"..{ROOT}/cuda/k.cuh..")
    assert len(leaked_paths(tmp_path / "leaky.whl", [ROOT])) == 1


@pytest.mark.parametrize("version", sorted(interpreters()))
def test_one_wheel_launches_under_every_python(version, wheel, driver, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    environment = {"PYTHONPATH": f"{tmp_path}:{ROOT / 'tests'}", "PYTHONDONTWRITEBYTECODE": "1"}

    def run(*arguments):
        command = [interpreters()[version], "-S", *arguments]
        return subprocess.run(
            command, env=environment, capture_output=True, text=True, check=True
        ).stdout

    assert (
        run("-c", LAUNCH_WITHOUT_TORCH, driver) == "(4, 1, 1) 9 [4096, 0, 0, 1, 2, 3, 4, 5, 6, 0]\n"
    )
    assert "torch is not installed" in run("-m", "sgl_prebuilt", "doctor")
    assert ": ok;" in run("-m", "sgl_prebuilt", "verify")

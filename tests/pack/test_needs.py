"""What is read from a binary, against pyelftools and against auditwheel's policies."""

import io
import json
import random
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from sgl_prebuilt import _launcher
from sgl_prebuilt.pack.elf import Elf
from sgl_prebuilt.pack.manylinux import OLDEST, first_platform, is_system_version
from sgl_prebuilt.pack.needs import needs_of
from support.artifacts import CUBIN, for_cpu, library


@pytest.mark.parametrize("cpu", ["x86_64", "aarch64"])
def test_each_symbol_version_gets_the_first_platform_that_auditwheel_allows_it_on(cpu):
    policies = json.loads((files("auditwheel") / "policy/manylinux-policy.json").read_text())
    first = {}
    for policy in policies:
        for family, numbers in policy["symbol_versions"].get(cpu, {}).items():
            minor = max(int(policy["name"].rpartition("_")[2]), OLDEST)
            for version in (f"{family}_{number}" for number in numbers):
                first[version] = min(first.get(version, minor), minor)
    assert len(first) > 80 and all(map(is_system_version, first))
    ours = {version: first_platform(version, cpu) for version in first}
    # A platform that is newer than the table may add versions, and those get no manylinux tag.
    assert {v: m for v, m in first.items() if m != ours[v] and (ours[v] or m <= 41)} == {}


@pytest.mark.parametrize(
    ("versions", "platform"),
    [
        (["GLIBC_2.2.5", "GLIBCXX_3.4", "libcudart.so.12"], "manylinux_2_28_x86_64"),
        (["GLIBC_2.9", "GLIBC_2.32", "CXXABI_1.3.9"], "manylinux_2_34_x86_64"),
        (["GLIBC_2.34", "GLIBC_ABI_DT_RELR"], "manylinux_2_36_x86_64"),
        (["GLIBC_2.50"], "manylinux_2_50_x86_64"),
        (["GLIBC_2.17", "GLIBC_PRIVATE"], "linux_x86_64"),
    ],
)
def test_the_platform_of_a_library(versions, platform):
    needs = needs_of([for_cpu(library(*versions), "x86_64"), CUBIN, b"text"])
    assert (needs.platform, needs.libraries) == (platform, ["libtvm_ffi.so"])


def test_symbol_versions_are_read_as_pyelftools_reads_them():
    for data in (Path(_launcher.__file__).read_bytes(), Path("/bin/ls").read_bytes()):
        table = ELFFile(io.BytesIO(data)).get_section_by_name(".gnu.version_r")
        expected = [each.name for _, versions in table.iter_versions() for each in versions]
        assert Elf(data).needed_versions() == expected != []


def test_damaged_symbol_versions_raise_only_value_error():
    data, rng, refused = library("GLIBC_2.17", "GCC_3.0"), random.Random(0), 300
    table = Elf(data).sections[".gnu.version_r"]
    for _ in range(refused):
        at = table.offset + rng.randrange(table.size)
        with suppress(ValueError):
            needs_of([data[:at] + rng.randbytes(1) + data[at + 1 :]])
            refused -= 1
    assert 0 < refused < 300

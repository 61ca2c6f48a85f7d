"""A small wheel that stands for far more is refused at little cost, and in few words."""

import json
import struct
import tracemalloc
import zipfile

import pytest
from hypothesis import given, strategies as st

import sgl_prebuilt as sp
from sgl_prebuilt.cli import main
from sgl_prebuilt.pack.elf import Elf
from sgl_prebuilt.pack.locate import open_pack
from sgl_prebuilt.pack.manifest import digest
from support import commands

NAME, INFO, PACK = "k-1+cu129-py3-none-any.whl", "k-1+cu129.dist-info/", "k/_pack/"
RELEASED = commands.TESTS / "released/pack-1"
MIB = 2**20


def save(folder, changes):
    """A wheel around a released pack, with these files replaced or added."""
    files = {f"{INFO}METADATA": b"Name: k\nVersion: 1+cu129\n", f"{INFO}RECORD": b""}
    for path in (path for path in RELEASED.rglob("*") if path.is_file()):
        files[PACK + str(path.relative_to(RELEASED))] = path.read_bytes()
    with zipfile.ZipFile(folder / NAME, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in {**files, **changes}.items():
            archive.writestr(name, data)
    return folder / NAME


def manifest(**changes):
    fields = json.loads((RELEASED / "manifest.json").read_text())
    return {f"{PACK}manifest.json": json.dumps({**fields, **changes}).encode()}


def complaint(capsys, *arguments):
    assert main(list(map(str, arguments))) == 1
    text = "".join(capsys.readouterr())
    assert len(text) < 6100
    return text


def test_a_huge_manifest_is_refused_by_every_reader(tmp_path, capsys):
    wheel = save(tmp_path, {f"{PACK}manifest.json": b" " * 17 * MIB})
    for command in (["verify"], ["list"], ["index", "-o", tmp_path / "site"]):
        assert "manifest.json is too large" in complaint(capsys, *command, wheel)
    assert "is too large" in complaint(capsys, "run", "--pack", wheel, "--", "true")
    for location in (wheel, commands.unpack(wheel, tmp_path) / "k"):
        with pytest.raises(sp.PackError, match=r"manifest\.json is too large"):
            sp.load_kernels(location)


@pytest.mark.parametrize(
    ("member", "size"),
    [
        (f"{INFO}RECORD", 17),
        (f"{INFO}METADATA", 5),
        (f"{PACK}sm_90a/double.json", 17),
        (f"{PACK}sm_90a/double.all.cubin", 129),
    ],
)
def test_every_file_that_is_read_whole_has_a_limit(tmp_path, capsys, member, size):
    wheel = save(tmp_path, {member: b"\n" * size * MIB})
    assert f"{member} is too large" in complaint(capsys, "verify", wheel)


def test_the_units_have_a_limit_together(tmp_path, capsys):
    unit = b'{"language": "cuda", "variants": {}, "excluded": {}}'.ljust(15 * MIB)
    kernels = {name: {"sm_80": digest(unit)} for name in "abcde"}
    files = {f"{PACK}sm_80/{name}.json": unit for name in kernels}
    wheel = save(tmp_path, files | manifest(kernels=kernels, targets=["sm_80"]))
    assert "the units are too large" in complaint(capsys, "list", wheel)


def test_a_member_that_understates_its_size_is_not_unpacked(tmp_path, capsys):
    wheel = save(tmp_path, {f"{PACK}manifest.json": b" " * 64 * MIB})
    wheel.write_bytes(wheel.read_bytes().replace(struct.pack("<I", 64 * MIB), b"\1\0\0\0"))
    tracemalloc.start()
    try:
        assert "damaged" in complaint(capsys, "list", wheel)
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (lambda: {"a/" * 400 + "b": b""}, "400 folders inside one another"),
        (lambda: {"a" * 60_000: b""}, "characters in a file's name"),
        (lambda: {f"{i:060000}": b"" for i in range(300)}, "bytes in its list of files"),
        (lambda: {"k/./_pack/manifest.json": b""}, "is repeated"),
        (lambda: {f"extra{i}": b"" for i in range(5000)}, "more"),
        (lambda: {f"{INFO}RECORD": b"a,b,\n" * 60_000}, "RECORD is too large"),
        (lambda: manifest(targets=["sm_80"] * 1000), "names a target twice"),
        (lambda: manifest(flavour="x" * MIB), "malformed"),
        (lambda: manifest(version="x" * MIB), "the manifest says"),
    ],
)
def test_other_ways_to_be_large(tmp_path, capsys, changes, cause):
    assert cause in complaint(capsys, "verify", save(tmp_path, changes()))


def test_a_library_call_quotes_little(tmp_path):
    with pytest.raises(sp.PackError) as raised:
        open_pack(save(tmp_path, manifest(format="x" * MIB)))
    assert len(str(raised.value)) <= 1000


def test_sections_that_all_share_one_long_name():
    count, names = 1000, b"a" * 100_000 + b"\0"
    header = struct.pack("<4sBB34xQ12xHH", b"\x7fELF", 2, 1, 64, count, 0)
    section = struct.pack("<24xQQ24x", 64 + 64 * count, len(names))
    with pytest.raises(ValueError, match="names are far longer"):
        Elf(header + section * count + names)


def test_a_field_of_any_type_ends_in_a_status(tmp_path, capsys):
    text = (RELEASED / "sm_90a/double.json").read_text()
    kernels = json.loads((RELEASED / "manifest.json").read_text())["kernels"]
    name, entry = min(json.loads(text)["variants"].items())

    @given(
        st.sampled_from(sorted(entry)), st.sampled_from([None, 1, "", [[]], {"a": []}, "x" * 10**4])
    )
    def check(field, value):
        unit = json.loads(text)
        unit["variants"][name][field] = value
        data = json.dumps(unit).encode()
        kernels["double"]["sm_90a"] = digest(data)
        wheel = save(tmp_path, {f"{PACK}sm_90a/double.json": data} | manifest(kernels=kernels))
        complaint(capsys, "verify", wheel)
        assert main(["list", str(wheel)]) in (0, 1)
        assert len(capsys.readouterr().err) < 2000

    check()

import json
import random
import zipfile

import pytest

from sgl_prebuilt.cli import main
from sgl_prebuilt.pack import wheel_file
from support.wheel_copy import PACK, WheelCopy


@pytest.fixture
def problems(capsys):
    def verify(*path):
        status = main(["verify", "--json", *map(str, path)])
        report = json.loads(capsys.readouterr().out)
        assert status == (not report["ok"]) == bool(report["problems"])
        return "\n".join(report["problems"])

    return verify


def test_the_wheel_and_its_installation_pass(wheel, problems, tmp_path):
    assert problems(wheel) == problems() == problems(WheelCopy(wheel).save(tmp_path)) == ""


def untag(suffix):
    return lambda copy: copy.replace(
        suffix, copy.version.encode(), copy.version.split("+")[0].encode()
    )


def rename_file(copy):
    copy.name = copy.name.replace(copy.version, "9.9+cu129")


def rename_dist_info(copy):
    copy.files = {name.replace(copy.version, "9.9"): data for name, data in copy.files.items()}


def pass_for_another_flavour(copy):
    copy.relabel("0.2.0+cu118")
    compilers = {"nvcc": "11.8.89", "ptxas": "11.8.89"}
    copy.edit_manifest(lambda manifest: manifest.update(flavour="cu118", compilers=compilers))


def pass_for_another_target(copy):
    def change(manifest):
        manifest["targets"] = ["sm_121a"]
        for kernel, units in manifest["kernels"].items():
            units["sm_121a"] = units["sm_90a"]
            copy.files[f"{PACK}sm_121a/{kernel}.json"] = copy.files[f"{PACK}sm_90a/{kernel}.json"]

    copy.edit_manifest(change)


@pytest.mark.parametrize(
    ("tamper", "complaint"),
    [
        (untag("/METADATA"), "METADATA says sgl-prebuilt 0.2.0, but"),
        (untag("/_version.py"), "__version__ says"),
        (rename_file, "the file name says sgl_prebuilt 9.9+cu129"),
        (rename_dist_info, "the .dist-info folder says"),
        (lambda copy: copy.relabel("0.2.0+cu118"), "but the flavour is"),
        (pass_for_another_flavour, "CUDA release: the manifest says 11.8"),
        (pass_for_another_target, "target: the manifest says sm_121a, the cubin has sm_90a"),
        (
            lambda copy: copy.replace("sm_90a/rotary.cubin", b"ELF", b"ELG"),
            "rotary.cubin: its SHA-256",
        ),
        (lambda copy: copy.files.pop(f"{PACK}sm_90a/rotary.json"), "rotary.json: it is missing"),
        (lambda copy: copy.replace(".abi3.so", b"libdl.so.2", b"libc10.so\0"), "needs libc10.so"),
        (lambda copy: copy.files.update({"../up": b""}), "outside the wheel"),
    ],
)
def test_tampering_behind_a_correct_record(wheel, problems, tmp_path, tamper, complaint):
    copy = WheelCopy(wheel)
    tamper(copy)
    assert complaint.replace("0.2.0", wheel.name.split("-")[1].split("+")[0]) in problems(
        copy.save(tmp_path)
    )


def test_files_that_the_record_does_not_cover(wheel, problems, tmp_path):
    copy = WheelCopy(wheel)
    copy.files["extra.pth"] = b""
    copy.files["sgl_prebuilt/errors.py"] += b"#"
    copy.replace(
        "/RECORD", b"sgl_prebuilt/machine.py,sha256=", b"sgl_prebuilt/machine.py,,0\nnone,sha256="
    )
    found = problems(copy.save(tmp_path, update_record=False))
    assert "extra.pth is not listed" in found and "errors.py differs" in found
    assert "machine.py is not listed" in found and "none is missing" in found


def test_damage_anywhere_is_refused_and_never_crashes(wheel, problems, tmp_path):
    data, path, rng = wheel.read_bytes(), tmp_path / wheel.name, random.Random(0)
    for length in (0, 100, len(data) // 2, len(data) - 30):
        path.write_bytes(data[:length])
        assert "damaged or truncated" in problems(path)
    with zipfile.ZipFile(wheel) as archive:
        regions = [(0, archive.start_dir), (archive.start_dir, len(data) - 300)]
    for start, end in regions * 4:
        at = rng.randrange(start, end)
        path.write_bytes(data[:at] + rng.randbytes(256) + data[at + 256 :])
        assert problems(path)


def test_oversized_archives_are_refused_unread(wheel, problems, tmp_path, monkeypatch):
    with (tmp_path / wheel.name).open("wb") as sparse:
        sparse.truncate(wheel_file.MAX_ARCHIVE_BYTES + 1)
    assert "too large" in problems(tmp_path / wheel.name)
    monkeypatch.setattr(zipfile.ZipFile, "open", None)
    for limit, unit in (("MAX_UNPACKED_BYTES", "bytes when unpacked"), ("MAX_MEMBERS", "files")):
        monkeypatch.setattr(wheel_file, limit, 10)
        assert f"{unit}, and the limit is 10" in problems(wheel)


def test_what_is_no_wheel(problems, tmp_path):
    assert "not named like a wheel" in problems(tmp_path)
    assert "does not exist" in problems(tmp_path / "a-1-py3-none-any.whl")

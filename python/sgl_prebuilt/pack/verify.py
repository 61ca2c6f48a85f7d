"""Checks that a wheel, or this installation, is whole and is what it says it is."""

import base64
import csv
import hashlib
import re
import zipfile
from dataclasses import dataclass
from email.parser import BytesHeaderParser
from pathlib import Path

from sgl_prebuilt.errors import PackError
from sgl_prebuilt.pack.audit import audit_pack
from sgl_prebuilt.pack.elf import Elf
from sgl_prebuilt.pack.reader import PACK_FOLDER, Pack
from sgl_prebuilt.pack.wheel_file import canonical_name, open_wheel

_GLIBC = re.compile(r"(lib(c|m|dl|pthread|rt)|ld-linux-[\w-]+)\.so\.\d")

Folder = Path | zipfile.Path


@dataclass(frozen=True)
class Verdict:
    subject: str
    variants: int
    problems: list[str]


def verify_wheel(path: Path) -> Verdict:
    """Raises PackError if the wheel cannot be read far enough to list its problems."""
    with open_wheel(path) as wheel:
        files = {name for name in wheel.archive.namelist() if not name.endswith("/")}
        claims = {"the file name": (wheel.name, wheel.version)}
        root = zipfile.Path(wheel.archive)
        return _verify(path.name, root, wheel.dist_info, wheel.pack(), claims, files)


def verify_installed() -> Verdict:
    package = Path(__file__).parent.parent
    found = sorted(path.name for path in package.parent.glob(f"{package.name}-*.dist-info"))
    if len(found) != 1:
        raise PackError(f"{package.parent} records {len(found)} installs of sgl-prebuilt: {found}")
    return _verify(str(package), package.parent, found[0], Pack(package / PACK_FOLDER), {}, set())


def _verify(
    subject: str,
    root: Folder,
    dist_info: str,
    pack: Pack,
    claims: dict[str, tuple[str, str]],
    files: set[str],
) -> Verdict:
    record = _read_record(root, dist_info)
    covered = {f"{dist_info}/RECORD", *(name for name, recorded in record.items() if recorded)}
    problems = [f"{name} is not listed in RECORD" for name in sorted(files - covered)]
    for name, recorded in record.items():
        # An installer also records the scripts and bytecode that it makes.
        if recorded and not name.startswith(".."):
            problems += _file_problems(root, name, recorded)
    problems += _identity_problems(root, dist_info, pack, claims, list(record))
    variants = 0
    try:
        problems += audit_pack(pack)
        variants = sum(len(unit.variants) for _, _, unit in pack.units())
    except PackError as error:
        problems.append(str(error))
    return Verdict(subject, variants, problems)


def _read(root: Folder, name: str) -> bytes:
    if not (root / name).is_file():
        raise PackError(f"{root / name} is missing")
    return (root / name).read_bytes()


def _read_record(root: Folder, dist_info: str) -> dict[str, str]:
    lines = _read(root, f"{dist_info}/RECORD").decode(errors="replace").splitlines()
    try:
        return {name: recorded for name, recorded, _ in filter(None, csv.reader(lines))}
    except (ValueError, csv.Error) as error:
        raise PackError(f"{root / dist_info}: RECORD is malformed ({error})") from error


def _file_problems(root: Folder, name: str, recorded: str) -> list[str]:
    if not (root / name).is_file():
        return [f"{name} is missing"]
    data = (root / name).read_bytes()
    actual = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
    problems = [] if recorded == f"sha256={actual}" else [f"{name} differs from its RECORD entry"]
    if re.search(r"\.so(\.\d+)*$", name):
        try:
            elf = Elf(data)
            problems += [f"{name} needs {n}" for n in elf.needed() if not _GLIBC.fullmatch(n)]
            problems += [f"{name} has the RPATH {path}" for path in elf.search_paths()]
        except ValueError as error:
            problems.append(f"{name}: {error}")
    return problems


def _identity_problems(
    root: Folder, dist_info: str, pack: Pack, claims: dict[str, tuple[str, str]], files: list[str]
) -> list[str]:
    manifest = pack.manifest
    metadata = BytesHeaderParser().parsebytes(_read(root, f"{dist_info}/METADATA"))
    name, _, version = dist_info.removesuffix(".dist-info").partition("-")
    claims = {
        **claims,
        "the .dist-info folder": (name, version),
        "METADATA": (str(metadata["Name"]), str(metadata["Version"])),
    }
    for file in files:
        if re.fullmatch(r"\w+/_version\.py", file):
            stated = re.search(r'__version__ = "(.*)"', _read(root, file).decode(errors="replace"))
            claims["__version__"] = (manifest.name, stated[1] if stated else "nothing")
    problems = [
        f"{where} says {name} {version}, but the manifest says {pack}"
        for where, (name, version) in claims.items()
        if (canonical_name(name), version) != (canonical_name(manifest.name), manifest.version)
    ]
    if manifest.version.partition("+")[2] != manifest.flavour:
        problems.append(f"the version is {manifest.version}, but the flavour is {manifest.flavour}")
    return problems

"""Checks that a wheel, or this installation, is complete, unchanged and labelled consistently."""

import base64
import csv
import hashlib
import io
import os
import re
import zipfile
from dataclasses import dataclass
from email.message import Message
from email.parser import BytesHeaderParser
from itertools import islice
from pathlib import Path

from sgl_prebuilt._shared.messages import shorten
from sgl_prebuilt.errors import PackError
from sgl_prebuilt.pack.audit import audit_pack
from sgl_prebuilt.pack.elf import Elf
from sgl_prebuilt.pack.files import MAX_BINARY_BYTES, MAX_TEXT_BYTES, File, chunks, read_at_most
from sgl_prebuilt.pack.needs import needs_in
from sgl_prebuilt.pack.reader import PACK_FOLDER, Pack
from sgl_prebuilt.pack.tags import Contents, pin, pins, requirement_problems, tag_problems
from sgl_prebuilt.pack.wheel_file import MAX_MEMBERS, canonical_name, open_wheel

OWN_PACKAGE = Path(__file__).parent.parent

_GLIBC = re.compile(r"(lib(c|m|dl|pthread|rt)|ld-linux-[\w-]+)\.so\.\d")
_VERSION_FILE = "sgl_prebuilt/_version.py"
_MAX_METADATA_BYTES = 4 * 2**20
_MAX_PROBLEMS = 20


@dataclass(frozen=True)
class Verdict:
    subject: str
    variants: int
    problems: list[str]
    artifacts: int = 0


def verify_wheel(path: Path) -> Verdict:
    """Raises PackError if the wheel cannot be read far enough to list its problems."""
    with open_wheel(path) as wheel:
        files = {name for name in wheel.archive.namelist() if not name.endswith("/")}
        claims = {"the file name": (wheel.name, wheel.version)}
        root = zipfile.Path(wheel.archive)
        return _verify(path.name, root, wheel.dist_info, wheel.pack(), claims, files, wheel.tag)


def verify_installed(package: Path = OWN_PACKAGE) -> Verdict:
    """`package` is the folder that a wheel installed."""
    package = Path(os.path.abspath(package))  # noqa: PTH100 (a link's target has no .dist-info)
    found = sorted(path.name for path in package.parent.glob(f"{package.name}-*.dist-info"))
    if len(found) != 1:
        name = canonical_name(package.name)
        raise PackError(f"{package.parent} records {len(found)} installs of {name}: {found}")
    return _verify(str(package), package.parent, found[0], Pack(package / PACK_FOLDER), {}, set())


def _verify(
    subject: str,
    root: File,
    dist_info: str,
    pack: Pack,
    claims: dict[str, tuple[str, str]],
    files: set[str],
    tag: str | None = None,
) -> Verdict:
    record = _read_record(root, dist_info)
    covered = {f"{dist_info}/RECORD", *(name for name, recorded in record.items() if recorded)}
    problems = [f"{name} is not listed in RECORD" for name in sorted(files - covered)]
    contents: Contents | None = None
    try:
        contents = needs_in(pack)
    except PackError as error:
        problems.append(str(error))
    # Unlike any other library, an artifact may need others: the program that it is for has them.
    exempt = {str(pack.root / a.path_of(name)) for a, _ in contents or () for name in a.files}
    for name, recorded in record.items():
        # An installer also records the scripts and bytecode that it makes.
        if recorded and not name.startswith(".."):
            problems += _file_problems(root, name, recorded)
            if contents is not None and str(root / name) not in exempt:
                problems += _library_problems(root, name)
    problems += _identity_problems(root, dist_info, pack, claims, list(record))
    variants = 0
    try:
        problems += audit_pack(pack)
        variants = sum(len(unit.variants) for _, _, unit in pack.units())
        problems += _label_problems(root / dist_info, pack, contents or (), tag)
    except PackError as error:
        problems.append(str(error))
    more = len(problems) - _MAX_PROBLEMS
    shown = [*map(shorten, problems[:_MAX_PROBLEMS]), *([f"and {more} more"] if more > 0 else [])]
    return Verdict(subject, variants, shown, len(contents or ()))


def _read(root: File, name: str, limit: int) -> bytes:
    if not (root / name).is_file():
        raise PackError(f"{root / name} is missing")
    return read_at_most(root / name, limit)


def _read_headers(root: File, name: str) -> Message:
    return BytesHeaderParser().parsebytes(_read(root, name, _MAX_METADATA_BYTES))


def _read_record(root: File, dist_info: str) -> dict[str, str]:
    text = _read(root, f"{dist_info}/RECORD", MAX_TEXT_BYTES).decode(errors="replace")
    try:
        rows = list(islice(filter(None, csv.reader(io.StringIO(text))), MAX_MEMBERS + 1))
        if len(rows) > MAX_MEMBERS:
            raise PackError(f"{root / dist_info}: RECORD is too large: over {MAX_MEMBERS} files")
        return {name: recorded for name, recorded, _ in rows}
    except (ValueError, csv.Error) as error:
        raise PackError(f"{root / dist_info}: RECORD is malformed ({error})") from error


def _file_problems(root: File, name: str, recorded: str) -> list[str]:
    if not (root / name).is_file():
        return [f"{name} is missing"]
    sha256 = hashlib.sha256()
    for chunk in chunks(root / name):
        sha256.update(chunk)
    actual = base64.urlsafe_b64encode(sha256.digest()).rstrip(b"=").decode()
    return [] if recorded == f"sha256={actual}" else [f"{name} differs from its RECORD entry"]


def _library_problems(root: File, name: str) -> list[str]:
    problems = []
    if re.search(r"\.so(\.\d+)*$", name) and (root / name).is_file():
        try:
            elf = Elf(_read(root, name, MAX_BINARY_BYTES))
            problems += [f"{name} needs {n}" for n in elf.needed() if not _GLIBC.fullmatch(n)]
            problems += [f"{name} has the RPATH {path}" for path in elf.search_paths()]
        except ValueError as error:
            problems.append(f"{name}: {error}")
    return problems


def _label_problems(dist_info: File, pack: Pack, contents: Contents, tag: str | None) -> list[str]:
    """Whether an installer could put the wheel where its content cannot be used."""
    users = [(wanted, artifact.name) for artifact, _ in contents for wanted in pins(artifact)]
    recorded = {k for k, _, unit in pack.units() if any(e.serves for e in unit.variants.values())}
    triton = pin("triton", pack.manifest.compilers.get("triton", ""))
    users += [(triton, kernel) for kernel in sorted(recorded)]
    required = _read_headers(dist_info, "METADATA").get_all("Requires-Dist", [])
    problems = requirement_problems(map(str, required), users)
    if contents:
        tags = [str(each).strip() for each in _read_headers(dist_info, "WHEEL").get_all("Tag", [])]
        problems += tag_problems("the file name", [tag], contents) if tag else []
        problems += tag_problems("WHEEL", tags, contents)
    return problems


def _identity_problems(
    root: File, dist_info: str, pack: Pack, claims: dict[str, tuple[str, str]], files: list[str]
) -> list[str]:
    manifest = pack.manifest
    metadata = _read_headers(root, f"{dist_info}/METADATA")
    name, _, version = dist_info.removesuffix(".dist-info").partition("-")
    claims = {
        **claims,
        "the .dist-info folder": (name, version),
        "METADATA": (str(metadata["Name"]), str(metadata["Version"])),
    }
    if _VERSION_FILE in files:
        source = _read(root, _VERSION_FILE, 2**12).decode(errors="replace")
        stated = re.search(r'__version__ = "(.*)"', source)
        claims["__version__"] = (manifest.name, stated[1] if stated else "nothing")
    problems = [
        f"{where} says {name} {version}, but the manifest says {pack}"
        for where, (name, version) in claims.items()
        if (canonical_name(name), version) != (canonical_name(manifest.name), manifest.version)
    ]
    if manifest.version.partition("+")[2] != manifest.flavour:
        problems.append(f"the version is {manifest.version}, but the flavour is {manifest.flavour}")
    return problems

"""Pins every package of this environment, with the index or the wheel that it is installed from."""

import json
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Iterator
from email.parser import Parser
from importlib.metadata import Distribution, distributions
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import Version
from wheel.wheelfile import WheelFile

from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.pack.wheel_file import canonical_name
from sgl_prebuilt.recording.installed import ENTRY_POINTS

#: The folder, beside requirements.txt, of the wheels that no public index has.
PACKAGES = "packages"
_OF_PYTORCH, _OF_FLASHINFER = "https://download.pytorch.org/whl/", "https://flashinfer.ai/whl/"
#: The index for a version with a label, such as 2.11.0+cu129, is this one followed by the label.
_INDEXES = {
    **dict.fromkeys(("torch", "torchvision", "torchaudio", "torchcodec", "torchao"), _OF_PYTORCH),
    **dict.fromkeys(("flashinfer-jit-cache", "flashinfer-cubin"), _OF_FLASHINFER),
}
#: These only build or install, so they are left out unless another package requires them.
_TOOLS = {
    "pip",
    "uv",
    "wheel",
    "build",
    "cmake",
    "py-rattler",
    "pyproject-metadata",
    "ruff",
    "mypy",
}
_WRITTEN_BY_INSTALLERS = {"RECORD", "INSTALLER", "REQUESTED", "direct_url.json", "uv_cache.json"}


def installed() -> dict[str, Distribution]:
    """By name, those that the image gets. The wheel of an earlier `freeze` is not among them."""
    found: dict[str, Distribution] = {}
    for each in distributions(
        path=[entry for entry in sys.path if entry and entry != str(Path.cwd())]
    ):
        if "Name" in each.metadata and not each.entry_points.select(group=ENTRY_POINTS):
            found.setdefault(canonical_name(each.metadata["Name"]), each)
    needed = {
        name for own, each in found.items() if own not in _TOOLS for name in _required_by(each)
    }
    return {name: found[name] for name in sorted(found) if name not in _TOOLS - needed}


def write_requirements(packages: dict[str, Distribution], folder: Path) -> None:
    """Writes requirements.txt, and the wheels that it names."""
    (wheels := folder / PACKAGES).mkdir()
    lines, indexes = [], set()
    for name, each in packages.items():
        origin, version = (
            json.loads(each.read_text("direct_url.json") or "{}"),
            Version(each.version),
        )
        is_public = not version.local or (name in _INDEXES and not version.is_devrelease)
        if origin.get("dir_info", {}).get("editable"):
            lines.append(f"./{PACKAGES}/{_built(name, origin['url'], wheels).name}")
        elif (
            (origin or not is_public or name == "sgl-prebuilt")
            and each.read_text("WHEEL")
            and each.read_text("INSTALLER") != "conda"
        ):
            lines.append(f"./{PACKAGES}/{_repacked(name, each, wheels).name}")
        else:
            lines.append(f"{name}=={version}")
            if name in _INDEXES and (version.local or name == "flashinfer-cubin"):
                indexes.add(f"--extra-index-url {_INDEXES[name]}{version.local or ''}")
    heading = "# All that is needed, so install it with --no-deps, from this folder."
    (folder / "requirements.txt").write_text("\n".join([heading, *sorted(indexes), *lines, ""]))


def _required_by(package: Distribution) -> Iterator[str]:
    for text in package.requires or ():
        try:
            wanted = Requirement(text)
        except InvalidRequirement:  # pip has installed it all the same
            continue
        if not wanted.marker or wanted.marker.evaluate({"extra": ""}):
            yield canonical_name(wanted.name)


def _built(name: str, url: str, wheels: Path) -> Path:
    """From the project's folder, as it is now."""
    project = url2pathname(urlsplit(url).path)
    with tempfile.TemporaryDirectory(dir=wheels) as scratch:
        command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "-q", "-w", scratch, project]
        if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise BuildError(
                f"{name} is installed with -e, and no wheel can be built from {project}. Install "
                f"it without -e, or uninstall it.\n{result.stderr[-1500:]}"
            )
        (wheel,) = Path(scratch).glob("*.whl")
        return wheel.rename(wheels / wheel.name)


def _repacked(name: str, package: Distribution, wheels: Path) -> Path:
    """From its installed files, which are what was recorded."""
    tags = [
        tag.split("-")
        for tag in Parser().parsestr(package.read_text("WHEEL") or "").get_all("Tag", [])
    ]
    tag = "-".join(".".join(sorted(set(part))) for part in zip(*tags, strict=True))
    stem = f"{name.replace('-', '_')}-{Version(package.version)}"
    generated = {point.name for point in package.entry_points if point.group.endswith("_scripts")}
    scripts = Path(sysconfig.get_path("scripts")).resolve()
    with WheelFile(wheel := wheels / f"{stem}-{tag}.whl", "w") as archive:
        for listed in sorted(package.files or ()):
            file, (top, *rest) = Path(listed.locate()).resolve(), listed.parts
            if top.endswith(".dist-info"):
                place = (
                    ""
                    if rest[0] in _WRITTEN_BY_INSTALLERS
                    else "/".join([f"{stem}.dist-info", *rest])
                )
            elif file.parent == scripts:
                place = "" if file.name in generated else f"{stem}.data/scripts/{file.name}"
            elif top == "..":
                place = f"{stem}.data/data/{'/'.join(part for part in rest if part != '..')}"
            else:
                place = "" if "__pycache__" in rest or top == "__pycache__" else listed.as_posix()
            if place:
                entry = zipfile.ZipInfo(place)  # with no time, so that the image's layer is reused
                entry.external_attr, entry.compress_type = (
                    file.stat().st_mode << 16,
                    zipfile.ZIP_DEFLATED,
                )
                archive.writestr(
                    entry,
                    _with_any_python(file.read_bytes())
                    if file.parent == scripts
                    else file.read_bytes(),
                )
    return wheel


def _with_any_python(script: bytes) -> bytes:
    """As a wheel has it, for the installer to fill in."""
    first, _, rest = script.partition(b"\n")
    return b"#!python\n" + rest if first.startswith(b"#!") and b"python" in first else script

"""A kernel project: the folder that `sgl-prebuilt new` writes and `sgl-prebuilt build` reads."""

import keyword
import re
import sys
from pathlib import Path
from string import Template
from typing import Any

from pyproject_metadata import ConfigurationError, StandardMetadata

from sgl_prebuilt.build.jobs import read_variant_lists
from sgl_prebuilt.build.pack_wheel import Distribution, import_name
from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.pack.reader import PACK_FOLDER

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_TEMPLATES = Path(__file__).with_name("templates")
_SETTINGS = {"kernels": "kernels", "triton": ""}


def write_project(folder: Path, name: str, language: str) -> None:
    check_name(name)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BuildError(f"{folder} exists and is not an empty folder; choose another")
    names = {"name": name, "package": import_name(name)}
    for root in (_TEMPLATES / "common", _TEMPLATES / language):
        for template in root.rglob("*.in"):
            relative = str(template.relative_to(root).with_suffix(""))
            path = folder / relative.replace("package/", f"{names['package']}/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(Template(template.read_text()).substitute(names))


def read_project(folder: Path) -> Distribution:
    file = folder / "pyproject.toml"
    if not file.is_file():
        raise BuildError(f"{file} is missing; `sgl-prebuilt new` writes a project to start from")
    try:
        fields = tomllib.loads(file.read_text("utf-8-sig"))
        metadata = read_metadata(fields, folder)
        settings = _read_settings(fields.get("tool", {}).get("sgl-prebuilt", {}))
    except (ValueError, BuildError) as error:
        raise BuildError(f"{file}: {error}") from None
    dist_info = {
        f"licenses/{path}": (folder / path).read_bytes() for path in metadata.license_files or []
    }
    groups = {
        "console_scripts": metadata.scripts,
        "gui_scripts": metadata.gui_scripts,
        **metadata.entrypoints,
    }
    return Distribution(
        metadata,
        read_variant_lists([(folder / settings["kernels"]).resolve()]),
        _read_package(folder, import_name(metadata.name)),
        {**dist_info, **entry_points_file(groups)},
        settings["triton"] or None,
    )


def read_metadata(fields: dict[str, Any], folder: Path) -> StandardMetadata:
    try:
        metadata = StandardMetadata.from_pyproject(fields, folder)
    except ConfigurationError as error:
        raise BuildError(str(error)) from None
    check_name(metadata.name)
    if metadata.dynamic or metadata.version is None:
        raise BuildError("project.dynamic is not supported; state each field")
    if metadata.version.local:
        raise BuildError(f"write the version as {metadata.version.public}; the flavour is appended")
    return metadata


def check_name(name: str) -> None:
    plain = re.fullmatch(r"[A-Za-z]([\w.-]{0,80}[A-Za-z0-9])?", name, re.ASCII)
    package = import_name(name)
    if not plain or keyword.iskeyword(package):
        raise BuildError(
            f"{name!r} cannot name a package: use letters, digits, '-' and '_', from a letter on"
        )
    if package in {*sys.stdlib_module_names, "sgl_prebuilt", "torch", "triton"}:
        raise BuildError(f"{name!r} would clash with the module {package}; choose another name")


def entry_points_file(groups: dict[str, dict[str, str]]) -> dict[str, bytes]:
    text = "".join(
        f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in entries.items())
        for group, entries in groups.items()
        if entries
    )
    return {"entry_points.txt": text.encode()} if text else {}


def _read_settings(table: dict[str, Any]) -> dict[str, str]:
    for key, value in table.items():
        if key not in _SETTINGS or not isinstance(value, str):
            raise BuildError(
                f"tool.sgl-prebuilt.{key} = {value!r}: the settings are "
                f"{' and '.join(_SETTINGS)}, both strings"
            )
    return {**_SETTINGS, **table}


def _read_package(folder: Path, name: str) -> dict[str, bytes]:
    root = folder / "src" / name if (folder / "src" / name).is_dir() else folder / name
    if not (root / "__init__.py").is_file():
        raise BuildError(
            f"{root}/__init__.py is missing. It is named after the project, and holds at least "
            "`kernels = sgl_prebuilt.load_kernels(__file__)`"
        )
    files = {}
    for path in sorted(root.rglob("*")):
        parts = path.relative_to(root).parts
        if path.is_dir() or any(p in ("__pycache__", PACK_FOLDER) or p[0] == "." for p in parts):
            continue
        if ".so" in path.suffixes:
            raise BuildError(f"{path} is native code, and the wheel holds only data and Python")
        files["/".join(parts)] = path.read_bytes()
    return files

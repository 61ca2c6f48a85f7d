"""A kernel project: the folder that `sgl-prebuilt new` writes and `sgl-prebuilt build` reads."""

import difflib
import keyword
import re
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from string import Template
from typing import Any

from pyproject_metadata import (
    ConfigurationError,
    StandardMetadata,
    extras_project,
    extras_top_level,
)

from sgl_prebuilt.build.jobs import read_variant_lists
from sgl_prebuilt.build.pack_wheel import Distribution, import_name
from sgl_prebuilt.build.package_files import licence_files, package_files
from sgl_prebuilt.build.source_tree import clutter, report_left_out
from sgl_prebuilt.errors import BuildError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_TEMPLATES = Path(__file__).with_name("templates")
_TABLE = ("tool", "sgl-prebuilt")
_SETTINGS = {"kernels": "kernels", "triton": ""}


def write_project(folder: Path, name: str, language: str) -> None:
    check_name(name)
    if folder.exists() and not (folder.is_dir() and all(clutter(p.name) for p in folder.iterdir())):
        raise BuildError(f"{folder} exists and is not an empty folder; choose another")
    names = {"name": name, "package": import_name(name)}
    try:
        for root in (_TEMPLATES / "common", _TEMPLATES / language):
            for template in root.rglob("*.in"):
                relative = str(template.relative_to(root).with_suffix(""))
                path = folder / relative.replace("package/", f"{names['package']}/")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(Template(template.read_text()).substitute(names))
    except OSError as error:
        # Half a project would make the next attempt refuse the folder.
        for written in (names["package"], _SETTINGS["kernels"]):
            shutil.rmtree(folder / written, ignore_errors=True)
        (folder / "pyproject.toml").unlink(missing_ok=True)
        raise BuildError(f"cannot write {folder}: {error.strerror}") from error


def read_project(folder: Path) -> Distribution:
    file = folder / "pyproject.toml"
    if not file.is_file():
        raise BuildError(f"{file} is missing; `sgl-prebuilt new` writes a project to start from")
    try:
        fields = tomllib.loads(file.read_text("utf-8-sig"))
        settings = _read_settings(fields)
        metadata = read_metadata(fields, folder)
        groups = {
            "console_scripts": metadata.scripts,
            "gui_scripts": metadata.gui_scripts,
            **metadata.entrypoints,
        }
        entry_points = entry_points_file(groups)
    except (ValueError, RecursionError, BuildError) as error:
        raise BuildError(f"{file}: {error}") from None
    for key in sorted(extras_top_level(fields)):
        report_left_out(f"{key} of {file}", "settings go under [project] or [tool.sgl-prebuilt]")
    if metadata.license_files:
        metadata.license_files.sort()  # patterns find them in the file system's order
    licences = licence_files(folder, metadata.license_files)
    package = package_files(folder, import_name(metadata.name))
    return Distribution(
        metadata,
        read_variant_lists([(folder / settings["kernels"]).resolve()]),
        {name: path.read_bytes() for name, path in package.items()},
        {f"licenses/{name}": path.read_bytes() for name, path in licences.items()} | entry_points,
        settings["triton"] or None,
        {name for name, path in package.items() if path.stat().st_mode & stat.S_IXUSR},
    )


def read_metadata(fields: dict[str, Any], folder: Path) -> StandardMetadata:
    try:
        metadata = StandardMetadata.from_pyproject(fields, folder, allow_extra_keys=True)
    except ConfigurationError as error:
        raise BuildError(str(error)) from None
    if unknown := extras_project(fields):
        raise BuildError(f"project.{min(unknown)} is no key of [project]; correct or remove it")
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
            f"{name!r} cannot name a package: start with a letter, and use only letters, digits, "
            "'-' and '_'"
        )
    if package in {*sys.stdlib_module_names, "sgl_prebuilt", "torch", "triton"}:
        raise BuildError(f"{name!r} would clash with the module {package}; choose another name")


def entry_points_file(groups: dict[str, dict[str, str]]) -> dict[str, bytes]:
    for group, entries in groups.items():
        for name, value in entries.items():
            if not re.fullmatch(r"[^\s\[=#;][^=]*", name) or not (name + value).isprintable():
                raise BuildError(f"{name!r} = {value!r} is no entry point of {group}")
    text = "".join(
        f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in entries.items())
        for group, entries in groups.items()
        if entries
    )
    return {"entry_points.txt": text.encode()} if text else {}


def _read_settings(fields: dict[str, Any]) -> dict[str, str]:
    for keys in _tables(fields, depth=3):
        name = ".".join(keys)
        letters = re.sub(r"[\W_]", "", name.lower())
        if keys != _TABLE and difflib.get_close_matches(letters, ["toolsglprebuilt"], cutoff=0.8):
            raise BuildError(f"[{name}] would be ignored; write [tool.sgl-prebuilt]")
    table: Any = fields
    for key in _TABLE:
        if not isinstance(table := table.get(key, {}), dict):
            raise BuildError(f"{key} must be a table; write [tool.sgl-prebuilt]")
    for key, value in table.items():
        if key not in _SETTINGS or not isinstance(value, str):
            raise BuildError(
                f"tool.sgl-prebuilt.{key} = {value!r}: the settings are "
                f"{' and '.join(_SETTINGS)}, both strings"
            )
    return {**_SETTINGS, **table}


def _tables(fields: dict[str, Any], depth: int) -> Iterator[tuple[str, ...]]:
    """The keys that lead to each table."""
    for key, value in fields.items():
        if isinstance(value, dict) and depth:
            yield (key,)
            yield from ((key, *inner) for inner in _tables(value, depth - 1))

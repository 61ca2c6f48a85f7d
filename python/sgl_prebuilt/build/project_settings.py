"""What goes into a pack, and for which GPUs: the table [tool.sgl-prebuilt] of a pyproject.toml."""

import difflib
import keyword
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from sgl_prebuilt._shared.settings import setting
from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.pack.flavours import flavour_labels
from sgl_prebuilt.pack.wheel_file import canonical_name

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

KERNELS_FOLDER = "kernels"
_TABLE = ("tool", "sgl-prebuilt")
#: The environment wins for these, so that one CI workflow can build several flavours.
_VARIABLES = {"cuda": "SGL_PREBUILT_CUDA", "archs": "SGL_PREBUILT_ARCHS"}


@dataclass(frozen=True)
class Settings:
    #: The import name of the package that gets the pack.
    package: str = ""
    #: Folders with variant lists.
    kernels: Sequence[Path] = ()
    recordings: Sequence[Path] = ()
    cuda: str = ""
    archs: Sequence[str] = ()
    triton: str = ""
    vary: Sequence[str] = ()
    leave_out: Sequence[str] = ()
    exact: bool = False
    rebuild: bool = False
    #: Whether `sgl-prebuilt build` appends the flavour to the wheel's version.
    label: bool = True

    def overridden(self, **given: Any) -> "Settings":
        """By those of a command's options that were given."""
        return replace(self, **{name: value for name, value in given.items() if value})

    def for_version(self, version: str) -> "Settings":
        """A label in a backend's version, as in 1.0+cu126, chooses the flavour."""
        chosen = self.cuda or setting(_VARIABLES["cuda"])
        for label in flavour_labels(version):
            if (chosen := chosen or label) != label:
                raise BuildError(f"the version is {version}, but the flavour is {chosen}")
        return replace(self, cuda=chosen or "")

    def completed(self, name: str, folder: Path) -> "Settings":
        """With the defaults that depend on the project's name and folder."""
        package = self.package or import_name(name)
        if not all(p.isidentifier() and not keyword.iskeyword(p) for p in package.split(".")):
            raise BuildError(
                f"{package!r} is no import name. Set tool.sgl-prebuilt.package to the name that "
                'imports the package, such as "acme.kernels"'
            )
        usual = folder / KERNELS_FOLDER
        # Beside recordings, a folder of that name may be anything, such as the kernels' own source.
        declares = not self.recordings or any(usual.rglob("*_variants.py"))
        return replace(self, package=package, kernels=self.kernels or [usual] * declares)


def import_name(name: str) -> str:
    return canonical_name(name).replace("-", "_")


def read_pyproject(folder: Path) -> tuple[dict[str, Any], Settings]:
    """All of the file, and our settings in it."""
    file = folder / "pyproject.toml"
    if not file.is_file():
        raise BuildError(f"{file} is missing; `sgl-prebuilt new` writes a project to start from")
    try:
        document = tomllib.loads(file.read_text("utf-8-sig"))
        given = dict(_setting(key, value, folder) for key, value in _table(document).items())
    except (ValueError, RecursionError, BuildError) as error:
        raise BuildError(f"{file}: {error}") from None
    overridden = {name for name, variable in _VARIABLES.items() if setting(variable)}
    return document, Settings(**{k: v for k, v in given.items() if k not in overridden})


def stated_name(document: dict[str, Any]) -> str:
    """Empty if the project leaves its name to its backend's own configuration."""
    project = document.get("project")
    return str(project.get("name", "")) if isinstance(project, dict) else ""


def _setting(key: str, value: Any, folder: Path) -> tuple[str, Any]:
    defaults = {field.name.replace("_", "-"): field.default for field in fields(Settings)}
    subject, name = f"tool.sgl-prebuilt.{key} = {value!r}", key.replace("-", "_")
    if key not in defaults:
        raise BuildError(f"{subject}: the settings are {', '.join(defaults)}")
    if not isinstance(default := defaults[key], tuple):
        if type(value) is not type(default):
            wanted = "a string" if isinstance(default, str) else "true or false"
            raise BuildError(f"{subject}: it must be {wanted}")
        return name, value
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        raise BuildError(f"{subject}: it must be a string, or a list of strings")
    if key == "kernels" and not items:
        raise BuildError(f"{subject}: name a folder, or remove the setting")
    return name, [folder / item for item in items] if key in ("kernels", "recordings") else items


def _table(document: dict[str, Any]) -> dict[str, Any]:
    for keys in _tables(document, depth=3):
        name = ".".join(keys)
        letters = re.sub(r"[\W_]", "", name.lower())
        if keys != _TABLE and difflib.get_close_matches(letters, ["toolsglprebuilt"], cutoff=0.8):
            raise BuildError(f"[{name}] would be ignored; write [tool.sgl-prebuilt]")
    table = document
    for key in _TABLE:
        if not isinstance(table := table.get(key, {}), dict):
            raise BuildError(f"{key} must be a table; write [tool.sgl-prebuilt]")
    return table


def _tables(document: dict[str, Any], depth: int) -> Iterator[tuple[str, ...]]:
    """The keys that lead to each table."""
    for key, value in document.items():
        if isinstance(value, dict) and depth:
            yield (key,)
            yield from ((key, *inner) for inner in _tables(value, depth - 1))

"""Installed distributions and their licence files, found without importing them."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from sgl_prebuilt.pack.files import is_plain_path
from sgl_prebuilt.pack.wheel_file import canonical_name, public_version
from sgl_prebuilt.recording.licences import licence_text

_CUSTOMARY = re.compile(r"licen[cs]e|copying|notice|authors", re.IGNORECASE)


class Owner(NamedTuple):
    dist_info: Path
    #: Installed with `pip install -e`, so its files are not beside the .dist-info folder.
    editable: bool = False

    @property
    def name(self) -> str:
        return self.dist_info.stem

    def licences(self) -> dict[str, str]:
        from importlib.metadata import Distribution  # slow, and few processes need it

        metadata = Distribution.at(self.dist_info).metadata
        declared = metadata.get_all("License-File") or []
        found = {}
        for file in filter(Path.is_file, self.dist_info.rglob("*")):
            path = file.relative_to(self.dist_info).as_posix()
            if (_CUSTOMARY.match(path) or path in declared) and is_plain_path(path):
                found[path.removeprefix("licenses/")] = licence_text(file.read_bytes())
        # Some have the whole text in their metadata instead. One line is only the licence's name.
        stated = "".join(metadata.get_all("License") or [])
        return found or ({"LICENSE": f"{stated}\n"} if "\n" in stated else {})


def stem(name: str, version: str) -> str:
    """NAME-VERSION, as an installer names the .dist-info folder."""
    return f"{canonical_name(name).replace('-', '_')}-{version}"


def installed(name: str, version: str) -> Owner | None:
    """Any build of that release will do, since they have the same licence."""
    wanted = stem(name, public_version(version))
    for folder in sys.path:
        for dist_info in Path(folder).glob("*.dist-info"):
            found, _, release = dist_info.stem.rpartition("-")
            if stem(found, public_version(release)) == wanted:
                return Owner(dist_info)
    return None


def owner_of(file: Path) -> Owner | None:
    """Not by `packages_distributions`, which takes seconds and confuses those that share a name."""
    for folder in file.parents:
        entry = f"\n{file.relative_to(folder).as_posix()},".encode()
        for record in folder.glob("*.dist-info/RECORD"):
            if entry in b"\n" + record.read_bytes():
                return Owner(record.parent)
    parents = file.resolve().parents
    projects = {project: info for project, info in _editable_projects() if project in parents}
    return Owner(projects[max(projects)], editable=True) if projects else None


def _editable_projects() -> Iterator[tuple[Path, Path]]:
    for folder in sys.path:
        for file in Path(folder).glob("*.dist-info/direct_url.json"):
            fields = json.loads(file.read_bytes())
            if fields.get("dir_info", {}).get("editable"):
                yield Path(unquote(urlsplit(fields["url"]).path)).resolve(), file.parent

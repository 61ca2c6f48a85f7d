"""Finds the installed distribution that a file belongs to."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from sgl_prebuilt.recording.distributions import Owner

__all__ = ["Owner", "owner_of"]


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

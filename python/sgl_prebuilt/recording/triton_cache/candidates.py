"""Holds Inductor's kernels back from a recording, until it is known which of them are launched.

Tuning compiles many that lose, often in worker processes, so they wait in the scratch folder.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from sgl_prebuilt._shared.publishing import write_shared
from sgl_prebuilt.pack.artifacts import Artifact
from sgl_prebuilt.pack.manifest import digest
from sgl_prebuilt.recording.artifacts.library import Library


def set_aside(library: Library, request: Artifact, group: Mapping[str, str]) -> None:
    """`group` has the paths of the kernel's files in Triton's cache."""
    paths = {name: path for name, path in group.items() if name.endswith((".json", ".cubin"))}
    file = _file(library, Path(next(iter(paths.values()))).parent.name)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_shared(file, json.dumps([request.to_json(), paths]).encode(), file.parent)


def keep(library: Library, cache_folder: str) -> None:
    """Records the kernel with this folder in Triton's cache. Raises OSError if it is not known."""
    fields, paths = json.loads(_file(library, cache_folder).read_text())
    files = {name: Path(path).read_bytes() for name, path in paths.items()}
    digests = {name: digest(data) for name, data in files.items()}
    library.note(replace(Artifact.from_json(fields), files=digests), files.values())


def _file(library: Library, cache_folder: str) -> Path:
    return library.folder / "candidates" / f"{cache_folder}.json"

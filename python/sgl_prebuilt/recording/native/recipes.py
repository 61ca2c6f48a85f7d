"""Writes down how to compile a module again, on a machine that has none of this one's paths."""

import json
import os
import re
from functools import partial
from pathlib import Path

from sgl_prebuilt.pack.artifacts import Recipe
from sgl_prebuilt.pack.files import is_plain_path
from sgl_prebuilt.pack.manifest import digest
from sgl_prebuilt.recording.native.packages import installed_path
from sgl_prebuilt.recording.native.request import Request
from sgl_prebuilt.recording.native.serving import file_name


def recipe_of(request: Request, read: list[Path], scratch: Path) -> tuple[Recipe, list[bytes]]:
    """`read` has the files that went into the module. Also returns the recipe's contents."""

    def place(path: Path) -> str:
        if (step := request.step_that_makes(path)) is not None:
            return f"build/output{step}{path.suffix}"
        if installed := installed_path(path):
            return f"site/{installed}"
        plain = Path(os.path.normpath(path))
        return f"own/{plain.relative_to(scratch if plain.is_relative_to(scratch) else '/')}"

    def as_included_by(source: str, header: Path) -> str:
        return os.path.relpath(place(header), Path(source).parent)

    sources, headers = {}, {}
    for path, placed in zip(read, map(place, read), strict=True):
        if placed.startswith("site/"):
            headers[placed.removeprefix("site/")] = digest(path.read_bytes())
        else:
            sources[placed] = request.content(path, partial(as_included_by, placed))
    for flag in (flag for command in request.commands for flag in command.flags):
        for name in re.split("[,=]", flag):  # a file that it names in the working folder
            if is_plain_path(name) and request.folder / name in read:
                sources[f"build/{name}"] = (request.folder / name).read_bytes()

    listing = json.dumps(headers, sort_keys=True).encode()
    steps = [
        [command.role, *request.words(command, lambda path: "{root}/" + place(path))]
        for command in request.commands
    ]
    digests = {path: digest(data) for path, data in sources.items()}
    outputs = {file_name(request, result): place(result) for result in request.results}
    return Recipe(steps, digests, outputs, digest(listing)), [*sources.values(), listing]

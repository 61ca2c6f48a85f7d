"""Turns what the real compilers have just built into an artifact, with its recipe."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib.metadata import Distribution
from pathlib import Path

from sgl_prebuilt.errors import UnsupportedError
from sgl_prebuilt.pack.artifacts import Artifact, Recipe
from sgl_prebuilt.pack.manifest import digest
from sgl_prebuilt.recording.native import answers, dependencies
from sgl_prebuilt.recording.native.command import EMBEDDER
from sgl_prebuilt.recording.native.request import Request
from sgl_prebuilt.recording.native.serving import file_name
from sgl_prebuilt.recording.triton.licences import Owner, owner_of

#: By the package that a searched folder lies in. The first that fits is taken.
_ORIGINS = {
    "sglang": "SGLang",
    "deep_gemm": "DeepGEMM",
    "flashinfer": "FlashInfer",
    "tvm_ffi": "tvm-ffi",
    "torch": "torch.utils.cpp_extension",
}


def origin_of(folders: Iterable[Path], tool: str) -> str:
    parts = {part for folder in folders for part in folder.parts}
    return next((origin for package, origin in _ORIGINS.items() if package in parts), tool)


class Recorder:
    """Made before the real compilers run. Raises UnsupportedError for what cannot be served."""

    def __init__(self, request: Request, scratch: str, environment: Mapping[str, str]) -> None:
        if scratch in request.inputs["commands"]:
            raise UnsupportedError("a flag holds the path of a cache, which differs for each run")
        self._request, self._scratch, self._environment = request, scratch, environment
        self._found, self._uses_python = dependencies.scan(request, environment)

    def finish(
        self, tool: str, programs: Mapping[str, Sequence[str]]
    ) -> tuple[Artifact, list[bytes]]:
        """Also returns its contents. `programs` has this machine's command for each role."""
        request, found = self._request, self._found
        if found.changes(request) or replace(request).key != request.key:
            raise UnsupportedError("a source or header changed while it was being compiled")
        read = [*request.sources, *map(request.path_of, found.files)]
        used = {command.role: command.program for command in request.commands}
        given = answers.ask({**programs, **used}, self._environment)
        files = {file_name(request, result): result.read_bytes() for result in request.results}
        files |= {dependencies.FILE: found.to_bytes(), answers.FILE: answers.to_bytes(given)}
        inputs = request.inputs | {"dependencies": digest(files[dependencies.FILE])}
        if "nvcc" in used and (version := re.search(r"\bV([\d.]+)", str(given.get("nvcc")))):
            inputs["nvcc"] = version[1]
        owners = filter(None, map(_owner, (*read, *dependencies.shared_libraries(request))))
        recipe, sources = _recipe(request, read, Path(self._scratch))
        artifact = Artifact(
            request.name,
            request.key,
            origin_of(request.folders, tool),
            {name: digest(data) for name, data in files.items()},
            inputs,
            dict(sorted(map(_name_and_version, set(owners)))),
            request.python if self._uses_python else "",
            sorted({*map(int, re.findall(r"\b(?:sm|compute)_(\d+)", inputs["commands"]))}),
            None if EMBEDDER in used else recipe,
        )
        return artifact, [*files.values(), *sources]


def _recipe(request: Request, read: list[Path], scratch: Path) -> tuple[Recipe, list[bytes]]:
    def place(path: Path) -> str:
        if (step := request.step_that_makes(path)) is not None:
            return f"build/output{step}{path.suffix}"
        plain = Path(os.path.normpath(path))
        if (site := _site_of(plain)) and (plain.is_dir() or _owner(plain)):
            return f"site/{plain.relative_to(site)}"
        if plain.is_relative_to(scratch):
            return f"own/{plain.relative_to(scratch)}"
        return f"own{plain}"

    sources, headers = {}, {}
    for path in read:
        if place(path).startswith("site/"):
            headers[place(path).removeprefix("site/")] = digest(path.read_bytes())
            continue
        folder = Path(place(path)).parent
        sources[place(path)] = request.content(
            path, lambda to, here=folder: os.path.relpath(place(to), here)
        )  # type: ignore[misc]
    for flag in (flag for command in request.commands for flag in command.flags):
        for name in set(re.split("[,=]", flag)):  # a file that it names in the working folder
            if request.folder / name in read and not {"", ".", ".."} & set(name.split("/")):
                sources[f"build/{name}"] = (request.folder / name).read_bytes()
    listing = json.dumps(headers, sort_keys=True).encode()
    recipe = Recipe(
        [
            [c.role, *request.words(c, lambda path: f"{{root}}/{place(path)}")]
            for c in request.commands
        ],
        {path: digest(data) for path, data in sources.items()},
        {file_name(request, result): place(result) for result in request.results},
        digest(listing),
    )
    return recipe, [*sources.values(), listing]


@cache
def _site_of(path: Path) -> Path | None:
    """The folder of installed packages that holds it."""
    if path.parent == path:
        return None
    return path.parent if any(path.parent.glob("*.dist-info")) else _site_of(path.parent)


_owners: dict[tuple[str, ...], Owner | None] = {}


def _owner(file: Path) -> Owner | None:
    """An editable install's files count as the program's own, since its version says little."""
    plain = Path(os.path.normpath(file))
    if not (site := _site_of(plain)):
        return None
    # Asking is slow. Two parts tell the distributions in a namespace package apart.
    group = (str(site), *plain.relative_to(site).parts[:2])
    if not _owners.get(group):
        owner = owner_of(plain)
        _owners[group] = None if owner and owner.editable else owner
    return _owners[group]


def _name_and_version(owner: Owner) -> tuple[str, str]:
    installed = Distribution.at(owner.dist_info)
    return installed.name, installed.version

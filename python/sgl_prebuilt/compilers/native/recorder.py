"""Turns what the real compilers have just built into an artifact, with its recipe."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from sgl_prebuilt.capture.broker import broker
from sgl_prebuilt.capture.libraries import LIBRARIES
from sgl_prebuilt.compilers.native import machine, objects, packages, questions, surroundings
from sgl_prebuilt.compilers.native.drivers import Driver, real_program
from sgl_prebuilt.compilers.native.fingerprint import fingerprint, system_libraries
from sgl_prebuilt.compilers.native.foreign import contents, default_folders, endings, foreign_files
from sgl_prebuilt.compilers.native.machine import Machine
from sgl_prebuilt.compilers.native.ownership import is_shared_folder
from sgl_prebuilt.compilers.native.recipes import recipe_of
from sgl_prebuilt.compilers.native.scanning import Scan, scan
from sgl_prebuilt.compilers.native.serving import file_name
from sgl_prebuilt.errors import UnsupportedError
from sgl_prebuilt.pack.artifacts import MACHINE, Artifact
from sgl_prebuilt.pack.elf import Elf
from sgl_prebuilt.pack.manifest import digest
from sgl_prebuilt.recording.modules import answers, dependencies
from sgl_prebuilt.recording.modules.command import EMBEDDER, is_shared_library
from sgl_prebuilt.recording.modules.concealing import concealed
from sgl_prebuilt.recording.modules.libraries import libraries, soname
from sgl_prebuilt.recording.modules.names import MACHINE_FILE
from sgl_prebuilt.recording.modules.request import ModuleRequest


def origin_of(folders: Iterable[Path], tool: str) -> str:
    """By the package that a searched folder lies in."""
    parts = {part for folder in folders for part in folder.parts}
    known = ((module.partition(".")[0], origin) for module, origin in LIBRARIES.items())
    return next((origin for package, origin in known if origin and package in parts), tool)


class Recorder:
    """Made before the real compilers run. Raises UnsupportedError for what cannot be served."""

    def __init__(
        self,
        request: ModuleRequest,
        drivers: Sequence[Driver],
        scratch: str,
        environment: Mapping[str, str],
    ) -> None:
        if scratch in request.inputs["commands"]:
            raise UnsupportedError("a flag holds the path of a cache, which differs for each run")
        self._request, self._drivers, self._environment = request, drivers, environment
        self._scan = scan(request, environment)
        linked = system_libraries(request, drivers)
        self._machine = _machine(request, drivers, self._scan, linked)
        own, taken = self._scan.dependencies, self._machine
        facts = sorted(own.files.values()), own.sonames, taken.foreign, taken.settings
        #: A recorded module with another one may not be what the compilers would make now.
        self.fingerprint = fingerprint(
            drivers, [*self._scan.system_files, *linked, *libraries(request)], facts, Path(scratch)
        )

    def finish(
        self, origin: str, programs: Mapping[str, Sequence[str]]
    ) -> tuple[Artifact, list[bytes]]:
        """Also returns its contents. `programs` has this machine's command for each role."""
        request, found = self._request, self._scan.dependencies
        if replace(request).key != request.key:
            raise UnsupportedError("a source changed while it was being compiled")
        if changes := found.changes(request):
            raise UnsupportedError(f"{changes[0]} since the build began")
        read = [*request.sources, *map(request.path_of, found.files), *libraries(request)]
        used = {command.role: real_program(command, request.folder) for command in request.commands}
        given = questions.ask({**programs, **used}, self._environment)
        files = {file_name(request, result): result.read_bytes() for result in request.results}
        for data in (data for data in files.values() if data.startswith(b"\x7fELF")):
            if by_path := [library for library in Elf(data).needed() if "/" in library]:
                raise UnsupportedError(f"it loads {by_path[0]} by its path, for lack of a soname")
        files |= {dependencies.FILE: found.to_bytes(), answers.FILE: answers.to_bytes(given)}
        files[MACHINE_FILE] = self._machine.to_bytes()
        files[surroundings.FILE] = surroundings.to_bytes(self._drivers, broker.context.program)
        inputs = request.inputs | {"dependencies": digest(files[dependencies.FILE])}
        inputs[MACHINE] = self.fingerprint
        if (result := request.results[0]).suffix == ".o":  # so that a merge keeps each one
            inputs[objects.INPUT] = digest(files[file_name(request, result)])
        if "nvcc" in used and (version := re.search(r"\bV([\d.]+)", str(given.get("nvcc")))):
            inputs["nvcc"] = version[1]
        # The flavour's compilers would not get the flags that a wrapper or a variable has added.
        has_hidden_flags = self._machine.settings or any(d.adds_flags for d in self._drivers)
        is_rebuilt = EMBEDDER not in used and not has_hidden_flags
        recipe, sources = recipe_of(request, read, found.names) if is_rebuilt else (None, [])
        artifact = Artifact(
            request.name,
            request.key,
            origin,
            {name: digest(data) for name, data in files.items()},
            inputs,
            packages.versions(read),
            request.python if self._scan.uses_python else "",
            sorted({*map(int, re.findall(r"\b(?:sm|compute)_(\d+)", inputs["commands"]))}),
            recipe,
        )
        compared = json.loads(files[dependencies.FILE])["files"]
        facts = artifact.key, artifact.packages, artifact.python, compared
        slot = digest(json.dumps(facts).encode())[:24]
        return replace(artifact, slot=slot), [*files.values(), *sources]


def _machine(
    request: ModuleRequest, drivers: Sequence[Driver], found: Scan, linked: Sequence[Path]
) -> Machine:
    defaults = default_folders(request, drivers)
    known = {os.path.realpath(at) for at in (*defaults, *map(str, request.installed_folders))}
    others = [at for at in found.system_folders if is_shared_folder(at) and at not in known]
    read = found.dependencies
    ambiguous = endings(read.files) & endings(map(str, found.system_files)) & {*read.names}
    foreign = foreign_files(request, [*defaults, *others], read, ambiguous)
    return Machine(
        list(map(machine.identity_of, machine.host_compilers(drivers))),
        machine.settings_of(request, read),
        {name: contents(foreign[name]) for name in sorted(foreign)},
        sorted(ambiguous),
        list(map(concealed, others)),
        sorted(set(map(soname, filter(is_shared_library, linked))) - {""}),
        machine.versions_of(request, foreign),
    )

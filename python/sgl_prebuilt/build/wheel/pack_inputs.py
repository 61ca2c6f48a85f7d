"""Reads what the settings name, declared kernels and recordings, into what the builder takes."""

import shlex
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sgl_prebuilt._shared.folders import cache_root
from sgl_prebuilt.build.builder import Builder, Project
from sgl_prebuilt.build.declarations import RecordedKernel
from sgl_prebuilt.build.jobs import Declared
from sgl_prebuilt.build.options import BuildOptions, read_options
from sgl_prebuilt.build.project_settings import Settings
from sgl_prebuilt.build.recorded.artifacts import part_to_ship
from sgl_prebuilt.build.recorded.kernels import recorded_kernels
from sgl_prebuilt.build.recorded.metadata import licence_files, origins, requirements
from sgl_prebuilt.build.recorded.options import recorded_options
from sgl_prebuilt.build.recorded.rebuild import rebuild
from sgl_prebuilt.build.variant_lists import read_variant_lists
from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.pack.flavours import Matrix
from sgl_prebuilt.pack.reader import Pack
from sgl_prebuilt.pack.summary import exclusion_lines
from sgl_prebuilt.pack.targets import TARGETS
from sgl_prebuilt.recording import lockfile
from sgl_prebuilt.recording.artifacts.section import ArtifactSection, artifact_sections
from sgl_prebuilt.recording.journal import Journal
from sgl_prebuilt.recording.migration import migrated


@dataclass(frozen=True)
class PackInputs:
    package: str
    options: BuildOptions
    kernels: Sequence[Declared]
    #: The rest is from recordings. Artifacts are by the kind of compiler.
    artifacts: Mapping[str, ArtifactSection] = field(default_factory=dict)
    #: The versions of other distributions that they were made with.
    requirements: Collection[str] = ()
    licences: Mapping[str, bytes] = field(default_factory=dict)
    origins: Mapping[str, Any] = field(default_factory=dict)

    @property
    def has_declared_kernels(self) -> bool:
        return any(not isinstance(declared.kernel, RecordedKernel) for declared in self.kernels)

    def project(self, name: str, version: str) -> Project:
        return Project(name, version, self.kernels, artifacts=self.artifacts, origins=self.origins)

    def build(self, project: Project, output: Path, work: Path | None = None) -> Pack:
        """Call it inside a workspace. `work` keeps the compiled kernels between builds."""
        work = work or cache_root() / "units" / f"{self.package}-{self.options.flavour.name}"
        Builder(self.options).build(project, work, output)
        _report_exclusions(pack := Pack(output))
        return pack


def read_declared(settings: Settings) -> list[Declared]:
    return [
        kernel for folder in settings.kernels for kernel in read_variant_lists([folder.resolve()])
    ]


def read_inputs(settings: Settings, matrix: Matrix) -> PackInputs:
    declared = read_declared(settings)
    if settings.recordings:
        recorded = _read_recordings(settings, matrix)
        return replace(recorded, kernels=[*declared, *recorded.kernels])
    if settings.vary or settings.leave_out or settings.exact or settings.rebuild:
        raise BuildError("vary, leave-out, exact and rebuild are for recordings, and there is none")
    options = read_options(matrix, settings.cuda, ",".join(settings.archs), settings.triton)
    return PackInputs(settings.package, options, declared)


def _read_recordings(settings: Settings, matrix: Matrix) -> PackInputs:
    sources = settings.recordings
    if settings.vary and settings.exact:
        raise BuildError("vary adds general variants, and exact forbids them; choose one")
    for source in (source for source in sources if Journal(source).files()):
        print(
            f"warning: {source} lacks the launches of a `record` that is running or was cut "
            f"short. `sgl-prebuilt record -o {shlex.quote(str(source))}` adds them.",
            file=sys.stderr,
        )
    recording = migrated(lockfile.merge(map(lockfile.read, sources)))
    recording = part_to_ship(recording, sources, settings.leave_out)
    archs = ",".join(settings.archs)
    options = recorded_options(recording, matrix, settings.cuda, archs, settings.triton)
    if settings.triton not in ("", options.triton):
        raise BuildError(f"{sources[0]} serves Triton {options.triton}, and is built with that")
    kernels = recorded_kernels(recording, settings)
    if settings.rebuild:
        recording = rebuild(recording, options)
    return PackInputs(
        settings.package,
        options,
        kernels,
        artifact_sections(recording),
        requirements(recording),
        licence_files(recording, settings.leave_out),
        origins(recording, settings.leave_out),
    )


def _report_exclusions(pack: Pack) -> None:
    for kernel, target, unit in pack.units():
        for _, variant, reason in exclusion_lines((target, *e) for e in unit.excluded.items()):
            print(f"not for {target}: {kernel}/{variant}: {reason}", file=sys.stderr)
        for variant, entry in unit.variants.items():
            if entry.shared > TARGETS[target].max_shared:
                print(
                    f"not for every GPU that {target} serves: {kernel}/{variant} needs "
                    f"{entry.shared} bytes of shared memory, and some have "
                    f"{TARGETS[target].max_shared}",
                    file=sys.stderr,
                )

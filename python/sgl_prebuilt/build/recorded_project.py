"""A recording as a project: its sources as files, its launches as variants, and its artifacts."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

from sgl_prebuilt._shared.folders import cache_root
from sgl_prebuilt._shared.locking import locked
from sgl_prebuilt.build.declarations import RecordedKernel
from sgl_prebuilt.build.jobs import Declared
from sgl_prebuilt.build.kernel_project import entry_points_file
from sgl_prebuilt.build.pack_wheel import Distribution, import_name
from sgl_prebuilt.build.recorded_artifacts import (
    all_artifacts,
    report_unsupported,
    servable,
    triton_section,
)
from sgl_prebuilt.build.recorded_metadata import recorded_metadata
from sgl_prebuilt.build.recorded_variants import all_variants, for_target, read_vary
from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.recording.artifacts.section import artifact_sections
from sgl_prebuilt.recording.lockfile import ENTRY_POINTS, Recording
from sgl_prebuilt.recording.triton.section import TritonSection, require_supported


def recorded_project(
    recording: Recording,
    origin: Path,
    name: str,
    version: str | None,
    leave_out: Collection[str],
    vary: Sequence[str] = (),
    exact: bool = False,
) -> Distribution:
    """`vary` has the values of `--vary`. With `exact`, no general variants are added."""
    section, artifacts = triton_section(recording), servable(recording)
    report_unsupported(recording)
    if not section and not artifacts:
        if all_artifacts(recording) or leave_out:
            raise BuildError(f"nothing in {origin} is left to build")
        raise BuildError(f"{origin} has no kernels: record a program that launches some")
    if section:
        require_supported(section.version)
    elif vary:
        raise BuildError(f"--vary is for Triton kernels, and {origin} has none")
    metadata, licences = recorded_metadata(recording, name, version, leave_out)
    package = import_name(name)
    holds = "What a recorded program compiled" if artifacts else "Recorded Triton kernels"
    return Distribution(
        metadata,
        _kernels(section, origin, package, leave_out, vary, exact) if section else [],
        {"__init__.py": f'"""{holds}, which `sgl-prebuilt run` serves."""\n'.encode()},
        entry_points_file({ENTRY_POINTS: {package: package}}) | licences,
        section.version if section else None,
        artifacts=artifact_sections(recording),
    )


def _kernels(
    section: TritonSection,
    origin: Path,
    package: str,
    leave_out: Collection[str],
    vary: Sequence[str],
    exact: bool,
) -> list[Declared]:
    folder = _write_sources(section, package)
    kernels, varying = [], read_vary(vary, section)
    for stem, recorded in section.kernels.items():
        left_out = recorded.function in leave_out
        variants = all_variants(section, stem, None if exact or left_out else varying[stem])
        kernel = RecordedKernel(
            stem,
            f"{stem}.py",
            partial(for_target, variants, left_out),
            fuse_multiply_add=True,
            function=recorded.function,
            choices=recorded.choices,
        )
        kernels.append(Declared(kernel, origin, folder))
    return kernels


def _write_sources(section: TritonSection, package: str) -> Path:
    folder = cache_root() / "recorded" / package
    sources = {f"{n}.py": "\n".join([*lines, ""]).encode() for n, lines in section.sources.items()}
    with locked(folder):
        for name, data in (sources | section.libraries).items():
            # A name stands for its content, so what another build is reading is left alone.
            if not (folder / name).is_file() or (folder / name).read_bytes() != data:
                (folder / name).write_bytes(data)
    return folder

"""A recording as a project: its sources as files, and its launches as variants."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

from sgl_prebuilt._shared.folders import cache_root
from sgl_prebuilt._shared.locking import locked
from sgl_prebuilt.build.declarations import RecordedKernel
from sgl_prebuilt.build.jobs import Declared
from sgl_prebuilt.build.kernel_project import entry_points_file
from sgl_prebuilt.build.pack_wheel import Distribution, import_name
from sgl_prebuilt.build.recorded_metadata import recorded_metadata
from sgl_prebuilt.build.recorded_variants import all_variants, for_target, read_vary
from sgl_prebuilt.errors import BuildError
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
    section = recording.get("triton")
    if not isinstance(section, TritonSection) or not section.kernels:
        raise BuildError(f"{origin} has no kernels: record a program that launches some")
    require_supported(section.version)
    functions = {kernel.function for kernel in section.kernels.values()}
    if unknown := set(leave_out) - functions:
        raise BuildError(f"{origin} has no {min(unknown)}; it has {', '.join(sorted(functions))}")
    metadata, licences = recorded_metadata(section, name, version, leave_out)

    package = import_name(name)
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
    return Distribution(
        metadata,
        kernels,
        {"__init__.py": b'"""Recorded Triton kernels, which `sgl-prebuilt run` serves."""\n'},
        entry_points_file({ENTRY_POINTS: {package: package}}) | licences,
        section.version,
        gpus={gpu for kernel in section.kernels.values() for gpu in kernel.gpus},
    )


def _write_sources(section: TritonSection, package: str) -> Path:
    folder = cache_root() / "recorded" / package
    sources = {f"{n}.py": "\n".join([*lines, ""]).encode() for n, lines in section.sources.items()}
    with locked(folder):
        for name, data in (sources | section.libraries).items():
            # A name stands for its content, so what another build is reading is left alone.
            if not (folder / name).is_file() or (folder / name).read_bytes() != data:
                (folder / name).write_bytes(data)
    return folder

"""A recording's Triton kernels as declarations: sources as files, and launches as variants."""

from functools import partial
from pathlib import Path

from sgl_prebuilt._shared.folders import cache_root
from sgl_prebuilt._shared.locking import locked
from sgl_prebuilt.build.declarations import RecordedKernel
from sgl_prebuilt.build.jobs import Declared
from sgl_prebuilt.build.project_settings import Settings
from sgl_prebuilt.build.recorded.artifacts import (
    servable,
    triton_section,
)
from sgl_prebuilt.build.recorded.variants import all_variants, for_target, read_vary
from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.recording.kernels.section import TritonSection, require_supported
from sgl_prebuilt.recording.lockfile import Recording


def recorded_kernels(recording: Recording, settings: Settings) -> list[Declared]:
    origin = settings.recordings[0]
    section, artifacts = triton_section(recording), servable(recording)
    if not section and not artifacts:
        if settings.leave_out:
            raise BuildError(f"nothing in {origin} is left to build")
        raise BuildError(f"{origin} has no kernels: record a program that launches some")
    if not section:
        if settings.vary:
            raise BuildError(f"--vary is for Triton kernels, and {origin} has none")
        return []
    require_supported(section.version)
    folder = _write_sources(section, settings.package)
    kernels, varying = [], read_vary(settings.vary, section)
    for stem, recorded in section.kernels.items():
        is_left_out = recorded.function in settings.leave_out
        general = None if settings.exact or is_left_out else varying[stem]
        variants = all_variants(section, stem, general)
        left_out = variants.keys() if is_left_out else settings.leave_out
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

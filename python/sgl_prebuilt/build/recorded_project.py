"""A recording as a project: its sources as files, and its launches as variants."""

from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

from sgl_prebuilt._shared.folders import cache_root
from sgl_prebuilt._shared.locking import locked
from sgl_prebuilt.build.declarations import Excluded, Expression, RecordedKernel, RecordedVariant
from sgl_prebuilt.build.jobs import Declared
from sgl_prebuilt.build.kernel_project import entry_points_file
from sgl_prebuilt.build.pack_wheel import Distribution, import_name
from sgl_prebuilt.build.recorded_metadata import recorded_metadata
from sgl_prebuilt.build.triton_lowering import unlaunchable
from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.pack.targets import Target
from sgl_prebuilt.recording.lockfile import ENTRY_POINTS, Recording
from sgl_prebuilt.recording.triton.section import Specialisation, TritonSection, require_supported


def recorded_project(
    recording: Recording, origin: Path, name: str, version: str | None, leave_out: Collection[str]
) -> Distribution:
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
    kernels, refusals = [], []
    for stem, recorded in section.kernels.items():
        left_out = recorded.function in leave_out
        kernel = RecordedKernel(
            stem,
            f"{stem}.py",
            partial(_variants, recorded.variants, left_out),
            fuse_multiply_add=True,
            function=recorded.function,
            choices=recorded.choices,
        )
        kernels.append(Declared(kernel, origin, folder))
        if recorded.unsupported and not left_out:
            subject = f"{origin}: kernel {recorded.module}.{recorded.function}"
            refusals.append(unlaunchable(subject, " and ".join(recorded.unsupported), kernel))
    if refusals:
        raise BuildError("\n".join(refusals))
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


def _variants(
    launches: dict[str, Specialisation], left_out: bool, target: Target
) -> Iterator[RecordedVariant | Excluded]:
    for name, launch in launches.items():
        if left_out:
            yield Excluded(name, "it was left out of the build")
            continue
        constants = {
            argument: Expression(value["expression"]) if isinstance(value, dict) else value
            for argument, value in launch.constants.items()
        }
        options = dict(launch.options)
        cluster = (options.pop("num_ctas", 1),)
        if cluster > (1,) and target.capability < 90:
            yield Excluded(name, f"{target.name} has no thread block clusters")
            continue
        yield RecordedVariant(
            name,
            launch.signature,
            constants,
            threads=32 * options.pop("num_warps"),
            stages=options.pop("num_stages"),
            pdl=options.pop("launch_pdl", False) and target.has_pdl,
            extern_libs=options.pop("extern_libs", {}),
            environment=options.pop("environment", {}),
            cluster=cluster,
            cooperative=options.pop("launch_cooperative_grid", False),
            options=options,  # what the fields above have left
            gpus=launch.gpus,
            symbol=launch.symbol,
        )

"""A recording as a project: its sources as files, and its launches as variants."""

from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

from sgl_prebuilt._locking import locked
from sgl_prebuilt.build.declarations import Excluded, Expression, RecordedKernel, Variant
from sgl_prebuilt.build.jobs import Declared
from sgl_prebuilt.build.kernel_project import entry_points_file, read_metadata
from sgl_prebuilt.build.pack_wheel import Distribution, import_name
from sgl_prebuilt.build.toolchain import cache_root
from sgl_prebuilt.build.triton_lowering import unlaunchable
from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.pack.manifest import digest
from sgl_prebuilt.pack.targets import Target
from sgl_prebuilt.recording.lockfile import ENTRY_POINTS, Launch, Recording, serialise


def recorded_project(
    recording: Recording, origin: Path, name: str, version: str | None, leave_out: Collection[str]
) -> Distribution:
    functions = {kernel.function for kernel in recording.kernels.values()}
    if not functions:
        raise BuildError(f"{origin} has no kernels: record a program that launches some")
    if unknown := set(leave_out) - functions:
        raise BuildError(f"{origin} has no {min(unknown)}; it has {', '.join(sorted(functions))}")
    # pip reinstalls only another version, so the default one changes with the recording.
    content = int(digest(serialise(recording).encode())[:6], 16)
    version = version or f"0.{recording.variant_count}.{content}"
    metadata = read_metadata({"project": {"name": name, "version": version}}, origin.parent)

    package = import_name(name)
    folder = _write_sources(recording, package)
    kernels, refusals = [], []
    for stem, recorded in recording.kernels.items():
        left_out = recorded.function in leave_out
        kernel = RecordedKernel(
            stem,
            f"{stem}.py",
            partial(_variants, recorded.variants, left_out),
            fuse_multiply_add=True,
            function=recorded.function,
            choices=recorded.choices,
            gpus=recorded.gpus,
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
        entry_points_file({ENTRY_POINTS: {package: package}}),
        recording.triton,
    )


def _write_sources(recording: Recording, package: str) -> Path:
    folder = cache_root() / "recorded" / package
    with locked(folder):
        for stem, lines in recording.sources.items():
            path, text = folder / f"{stem}.py", "\n".join([*lines, ""]).encode()
            # A name stands for its content, so what another build is reading is left alone.
            if not path.is_file() or path.read_bytes() != text:
                path.write_bytes(text)
    return folder


def _variants(
    launches: dict[str, Launch], left_out: bool, target: Target
) -> Iterator[Variant | Excluded]:
    for name, launch in launches.items():
        if left_out:
            yield Excluded(name, "it was left out of the build")
            continue
        constants = {
            argument: Expression(value["expression"]) if isinstance(value, dict) else value
            for argument, value in launch.constants.items()
        }
        options = dict(launch.options)
        yield Variant(
            name,
            launch.signature,
            constants,
            threads=32 * options.pop("num_warps"),
            stages=options.pop("num_stages"),
            pdl=options.pop("launch_pdl", False) and target.has_pdl,
            options=options,  # what the three above have left
        )

"""Chooses the artifacts of a recording that go into its wheel."""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from packaging.version import InvalidVersion, Version

from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.pack.artifacts import Artifact, is_named, listed
from sgl_prebuilt.pack.tags import PYTHON, pin, pins
from sgl_prebuilt.recording.artifacts.section import artifact_sections, without_orphans
from sgl_prebuilt.recording.kernels.section import TritonSection
from sgl_prebuilt.recording.lockfile import Recording

_DISTRIBUTION = re.compile(r"[a-z0-9]([a-z0-9._-]*[a-z0-9])?", re.ASCII | re.IGNORECASE)


def triton_section(recording: Recording) -> TritonSection | None:
    section = recording.get("triton")
    return section if isinstance(section, TritonSection) and section.kernels else None


def all_artifacts(recording: Recording) -> list[Artifact]:
    sections = artifact_sections(recording).values()
    return [artifact for section in sections for artifact in section.artifacts.values()]


def servable(recording: Recording) -> list[Artifact]:
    return [artifact for artifact in all_artifacts(recording) if not artifact.unsupported]


def part_to_ship(
    recording: Recording, sources: Sequence[Path], leave_out: Collection[str]
) -> Recording:
    """Without the artifacts in `leave_out`. Refuses what one wheel cannot hold."""
    triton, artifacts = triton_section(recording), all_artifacts(recording)
    functions = {kernel.function for kernel in triton.kernels.values()} if triton else set()
    variants = {v for kernel in triton.kernels.values() for v in kernel.variants} if triton else ()
    for name in sorted(set(leave_out).difference(functions, variants)):
        if not any(is_named(artifact, name) for artifact in artifacts):
            known = sorted(functions | {artifact.name for artifact in artifacts})
            raise BuildError(f"{sources[0]} has no {name}; it has {', '.join(known) or 'nothing'}")
    left = recording | {
        kind: section.with_only(
            artifact
            for artifact in section.artifacts.values()
            if not any(is_named(artifact, name) for name in leave_out)
        )
        for kind, section in artifact_sections(recording).items()
    }
    left = without_orphans(recording, left)
    _require_servable(left, leave_out)
    for artifact in servable(left):
        _check_labels(artifact)
    _require_one_environment(servable(left), triton, sources)
    return left


def _require_servable(recording: Recording, leave_out: Collection[str]) -> None:
    """Or a wheel would pass every check, and fail in production."""
    triton = triton_section(recording)
    refused = {
        a.label: f"{a.name}: {a.unsupported}" for a in all_artifacts(recording) if a.unsupported
    }
    for kernel in triton.kernels.values() if triton else ():
        for name, launch in kernel.variants.items():
            if launch.unsupported and not {name, kernel.function} & {*leave_out}:
                refused[name] = f"a launch of {kernel.function}: it needs {launch.unsupported}"
    if refused:
        lines = sorted(f"  {text} [{label}]" for label, text in refused.items())
        options = " ".join(f"--leave-out {label}" for label in sorted(refused))
        advice = f"To build without it, so that it is compiled when it is needed, pass: {options}"
        raise BuildError("\n".join(["some of what was recorded cannot be served:", *lines, advice]))


def _check_labels(artifact: Artifact) -> None:
    """These become part of the wheel's file name and of its METADATA."""
    advice = f"Build with --leave-out {artifact.label}"
    if artifact.python and not PYTHON.fullmatch(artifact.python):
        raise BuildError(
            f"{artifact.name} is for the Python {artifact.python!r}, which is no tag such as "
            f"cp312. {advice}"
        )
    for name, version in artifact.packages.items():
        if not _DISTRIBUTION.fullmatch(name) or not _is_version(version):
            raise BuildError(
                f"{artifact.name} is tied to version {version!r} of {name!r}, which a wheel "
                f"cannot require. {advice}"
            )


def _is_version(text: str) -> bool:
    try:
        Version(text)
    except InvalidVersion:
        return False
    return text == text.strip()


def _require_one_environment(
    artifacts: list[Artifact], triton: TritonSection | None, sources: Sequence[Path]
) -> None:
    # By what there can be only one of and the option of `prune` for it, and then by value.
    users: dict[tuple[str, str], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for artifact in artifacts:
        facts = [("Python", "--python", artifact.python), ("CPU", "--cpu", artifact.cpu)]
        facts += [(f"version of {p.partition('==')[0]}", "--package", p) for p in pins(artifact)]
        for what, option, value in facts:
            if value:
                users[what, option][value].add(artifact.name)
    # `prune --package` removes only artifacts, so the Triton of the kernels is the one to keep.
    fixed = pin("triton", triton.version) if triton else None
    if triton and fixed:
        kernels = (kernel.function for kernel in triton.kernels.values())
        users["version of triton", "--package"][fixed].update(kernels)

    for (what, option), names in sorted(users.items()):
        if len(names) == 1:
            continue
        lines = [f"a wheel can be for only one {what}, but there is code for {len(names)}:"]
        lines += [f"  {value}: {listed(names[value])}" for value in sorted(names)]
        for kept in [fixed] if fixed in names else sorted(names):
            options = [word for value in sorted(names.keys() - {kept}) for word in (option, value)]
            lines.append(f"To keep {kept}, run: {_prune_command(sources, options)}")
        advice = "Then build all.lock." if sources[1:] else "To keep both, prune a copy for each."
        raise BuildError("\n".join([*lines, advice]))


def _prune_command(sources: Sequence[Path], options: list[str]) -> str:
    if len(sources) == 1:
        return shlex.join(["sgl-prebuilt", "prune", str(sources[0]), *options])
    merged = [word for source in sources for word in ("--merge", str(source))]
    merge = shlex.join(["sgl-prebuilt", "record", "-o", "all.lock", *merged])
    return f"{merge} && {_prune_command([Path('all.lock')], options)}"

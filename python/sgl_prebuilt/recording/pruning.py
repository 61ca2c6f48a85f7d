"""Prunes a whole recording, in which a name or a GPU may belong to only some of the sections."""

from pathlib import Path

from sgl_prebuilt.errors import RecordingError
from sgl_prebuilt.pack.artifacts import Artifact, is_named
from sgl_prebuilt.recording.artifacts.section import artifact_sections, without_orphans
from sgl_prebuilt.recording.artifacts.tools import is_tied_to, losses, without_unwanted
from sgl_prebuilt.recording.kernels import pruning as triton_pruning
from sgl_prebuilt.recording.kernels.section import TritonSection
from sgl_prebuilt.recording.kernels.summary import matching
from sgl_prebuilt.recording.lockfile import Recording, without_empty_sections
from sgl_prebuilt.recording.sections import Unwanted


def prune(recording: Recording, unwanted: Unwanted, folder: Path) -> tuple[Recording, list[str]]:
    """What is left, and a line for each thing that is not. Anything named must exist."""
    sections = artifact_sections(recording)
    artifacts = [found for section in sections.values() for found in section.artifacts.values()]
    triton = recording.get("triton")
    triton = triton if isinstance(triton, TritonSection) else TritonSection("")
    _require_matches(unwanted, triton, artifacts)

    left: Recording = {}
    removed: list[str] = []
    if triton.kernels:
        pruned, removed = _prune_kernels(triton, unwanted, folder)
        left |= {"triton": pruned} if pruned.kernels else {}
    left |= {
        kind: without_unwanted(section, unwanted, folder) for kind, section in sections.items()
    }
    left = without_orphans(recording, left)
    for kind, section in artifact_sections(left).items():
        earlier = sections[kind].artifacts
        removed += losses([earlier[name] for name in earlier.keys() - section.artifacts.keys()])
    if not (left := without_empty_sections(left)):
        raise RecordingError(
            "that would leave no kernel or artifact. To start afresh, delete the recording"
        )
    return left, removed


def _prune_kernels(
    section: TritonSection, unwanted: Unwanted, folder: Path
) -> tuple[TritonSection, list[str]]:
    own = unwanted._replace(
        kernels=[name for name in unwanted.kernels if matching(section, name)],
        gpus=[gpu for gpu in unwanted.gpus if gpu in _gpus(section)],
    )
    return triton_pruning.prune(section, own, folder)


def _require_matches(unwanted: Unwanted, triton: TritonSection, artifacts: list[Artifact]) -> None:
    for name in unwanted.kernels:
        if not matching(triton, name) and not any(is_named(found, name) for found in artifacts):
            names = {kernel.function for kernel in triton.kernels.values()}
            names |= {found.name for found in artifacts}
            raise RecordingError(f"no kernel matches {name!r}; there are {_all(names)}")
    gpus = _gpus(triton) | {gpu for found in artifacts for gpu in found.gpus}
    if unknown := set(unwanted.gpus) - gpus:
        known = ", ".join(f"sm_{gpu}" for gpu in sorted(gpus)) or "unknown GPUs"
        raise RecordingError(f"nothing was recorded on sm_{min(unknown)}, only on {known}")
    for package in unwanted.packages:
        if not any(is_tied_to(found, package) for found in artifacts):
            tied = {f"{n}=={v}" for found in artifacts for n, v in found.packages.items()}
            raise RecordingError(f"no artifact is tied to {package!r}; there are {_all(tied)}")
    for named, values in (
        (unwanted.pythons, {found.python for found in artifacts} - {""}),
        (unwanted.cpus, {found.cpu for found in artifacts} - {""}),
    ):
        if others := set(named) - values:
            raise RecordingError(f"no artifact is for {min(others)!r}; there are {_all(values)}")
    if not triton.kernels and (unwanted.variants or unwanted.tunings):
        raise RecordingError(
            "only Triton kernels have variants and tunings, and there are none. To remove one "
            "artifact, give --kernel the label that `sgl-prebuilt list` shows in brackets"
        )


def _gpus(section: TritonSection) -> set[int]:
    return {gpu for kernel in section.kernels.values() for gpu in kernel.gpus}


def _all(names: set[str]) -> str:
    return ", ".join(sorted(names)) or "none"

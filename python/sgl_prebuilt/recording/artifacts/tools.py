"""What `list`, `verify` and `prune` do with a section of artifacts."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sgl_prebuilt._shared.messages import counted
from sgl_prebuilt.pack.artifact_summary import (
    MAX_SHOWN,
    Summary,
    compare_artifacts,
    show_artifacts,
    summarise_artifact,
)
from sgl_prebuilt.pack.artifacts import GENERATED_AGAIN, TRACED_AGAIN, Artifact, is_named, listed
from sgl_prebuilt.pack.wheel_file import canonical_name, public_version
from sgl_prebuilt.recording.artifacts.checking import findings
from sgl_prebuilt.recording.artifacts.section import ArtifactSection
from sgl_prebuilt.recording.sections import Finding, Unwanted


def describe(section: ArtifactSection) -> list[str]:
    found = section.artifacts.values()
    counts = Counter(artifact.origin for artifact in found if not artifact.unsupported)
    served = ", ".join(f"{count} from {origin}" for origin, count in sorted(counts.items()))
    again = [(a, how) for a in found for how in (GENERATED_AGAIN, TRACED_AGAIN) if how in a.inputs]
    return [
        counted(counts.total(), "artifact") + (f" ({served})" if served else ""),
        *sorted({f"cannot serve {a.name}: {a.unsupported}" for a in found if a.unsupported}),
        *sorted({f"{a.name} is {how} {a.inputs[how]}" for a, how in again}),
    ]


def select(section: ArtifactSection, kernel: str) -> ArtifactSection | None:
    chosen = [found for found in section.artifacts.values() if is_named(found, kernel)]
    return section.with_only(chosen) if chosen else None


def summarise(section: ArtifactSection) -> dict[str, Any]:
    return {"notes": describe(section)[1:], "artifacts": _summaries(section)}


def show(section: ArtifactSection, in_full: bool) -> list[str]:
    servable = (found for found in _summaries(section) if not found["unsupported"])
    return [*describe(section), *show_artifacts(servable, in_full)]


def compare(old: ArtifactSection | None, new: ArtifactSection | None) -> list[dict[str, Any]]:
    return compare_artifacts(*(_summaries(side) if side else [] for side in (old, new)))


def check(section: ArtifactSection, folder: Path) -> list[Finding]:
    return [finding for finding, _ in findings(section, folder)]


def without_unwanted(section: ArtifactSection, unwanted: Unwanted, folder: Path) -> ArtifactSection:
    """What matches nothing here is no error, since it may be meant for another section."""
    checked = findings(section, folder) if unwanted.changed else ()
    changed = {
        a.identity for finding, users in checked if finding.state == "changed" for a in users
    }
    return section.with_only(
        artifact
        for identity, artifact in section.artifacts.items()
        if identity not in changed and not _is_unwanted(artifact, unwanted)
    )


def is_tied_to(artifact: Artifact, package: str) -> bool:
    """`package` is NAME or NAME==VERSION. As for pip, a version covers its local versions."""
    wanted, _, release = package.partition("==")
    return any(
        canonical_name(name) == canonical_name(wanted)
        and release in ("", version, public_version(version))
        for name, version in artifact.packages.items()
    )


def _is_unwanted(artifact: Artifact, unwanted: Unwanted) -> bool:
    return (
        any(is_named(artifact, name) for name in unwanted.kernels)
        or any(is_tied_to(artifact, package) for package in unwanted.packages)
        or artifact.python in unwanted.pythons
        or artifact.cpu in unwanted.cpus
        or (bool(artifact.gpus) and set(artifact.gpus) <= set(unwanted.gpus))
        or (unwanted.unsupported and bool(artifact.unsupported))
    )


def losses(gone: list[Artifact]) -> Iterator[str]:
    by_origin = defaultdict(list)
    for artifact in sorted(gone, key=lambda found: (found.origin, found.name, found.label)):
        by_origin[artifact.origin].append(artifact)
    for origin, group in by_origin.items():
        if len(group) > MAX_SHOWN:
            yield f"{len(group)} artifacts from {origin}: {listed({a.name for a in group})}"
        else:
            yield from (f"{found.name} [{found.label}], from {origin}" for found in group)


def _summaries(section: ArtifactSection) -> list[Summary]:
    def summary(artifact: Artifact) -> Summary:
        fields = summarise_artifact(artifact, lambda name: section.read(artifact.files[name]))
        return fields | {"has_recipe": artifact.recipe is not None}

    return list(map(summary, section.artifacts.values()))

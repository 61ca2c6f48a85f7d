"""What the wheel of a recording says of itself: its version, its requirements and its licences."""

import os
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping
from datetime import datetime, timezone
from pathlib import Path

from pyproject_metadata import StandardMetadata

from sgl_prebuilt._shared.messages import shorten
from sgl_prebuilt.build.kernel_project import read_metadata
from sgl_prebuilt.build.recorded_artifacts import servable, triton_section
from sgl_prebuilt.errors import BuildError
from sgl_prebuilt.pack.tags import pin, pins
from sgl_prebuilt.recording.artifacts.section import artifact_sections, distributions_of
from sgl_prebuilt.recording.licences import Licences
from sgl_prebuilt.recording.lockfile import Recording
from sgl_prebuilt.recording.triton.references import named_by
from sgl_prebuilt.recording.triton.section import TritonSection


def recorded_metadata(
    recording: Recording, name: str, version: str | None, leave_out: Collection[str]
) -> tuple[StandardMetadata, dict[str, bytes]]:
    """Also returns the licence files, by their paths in the .dist-info folder."""
    section = triton_section(recording)
    required = {wanted for artifact in servable(recording) for wanted in pins(artifact)}
    required |= {pin("triton", section.version)} if section else set()
    project = {
        "name": name,
        "version": version or default_version(),
        "dependencies": sorted(required),
    }
    metadata = read_metadata({"project": project}, Path())
    files = _licences_of_kernels(section, leave_out).files() if section else {}
    files |= dict(sorted(_licences_of_artifacts(recording).files().items()))
    metadata.license_files = list(map(Path, files)) or None
    return metadata, {f"licenses/{path}": data for path, data in files.items()}


def default_version() -> str:
    """DATE.TIME.MICROSECONDS in UTC, so that pip takes each build for an upgrade of the last."""
    moment = datetime.now(timezone.utc)
    if epoch := os.environ.get("SOURCE_DATE_EPOCH"):
        try:
            moment = datetime.fromtimestamp(int(epoch), timezone.utc)
        except (ValueError, OverflowError, OSError):
            raise BuildError(
                f"SOURCE_DATE_EPOCH={epoch} is no time in seconds since 1970"
            ) from None
    return f"{moment:%Y%m%d}.{int(f'{moment:%H%M%S}')}.{moment.microsecond}"


def _licences_of_kernels(section: TritonSection, leave_out: Collection[str]) -> Licences:
    provenance, shipped, lacking = section.provenance, set(), defaultdict(set)
    for source, kernel in section.kernels.items():
        if kernel.function in leave_out:
            continue
        launches = [launch for launch in kernel.variants.values() if not launch.unsupported]
        sources = {source, *named_by(section, launches)} & section.sources.keys()
        shipped |= sources
        if not sources <= provenance.origins.keys():
            lacking["the recording lacks it; record again to add it"].add(kernel.function)
        for module, distribution in provenance.owners(sources):
            if not distribution:
                lacking[f"{module} belongs to no installed distribution"].add(kernel.function)
            elif not provenance.distributions.get(distribution):
                lacking[f"{distribution} has no licence file"].add(kernel.function)
    _report(lacking)
    return provenance.of(shipped)


def _licences_of_artifacts(recording: Recording) -> Licences:
    licences, lacking = Licences(), defaultdict(set)
    for section in artifact_sections(recording).values():
        licences.include(section.licences)
    for artifact in servable(recording):
        for distribution in distributions_of([artifact]):
            if distribution not in licences.distributions:
                lacking[f"the recording lacks that of {distribution}"].add(artifact.name)
            elif not licences.distributions[distribution]:
                lacking[f"{distribution} has no licence file"].add(artifact.name)
    _report(lacking)
    return licences.only(distributions_of(servable(recording)))


def _report(lacking: Mapping[str, set[str]]) -> None:
    for reason, names in sorted(lacking.items()):
        print(shorten(f"no licence for {', '.join(sorted(names))}: {reason}"), file=sys.stderr)

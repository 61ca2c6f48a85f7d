"""What a recording adds to a wheel's metadata: requirements, origins and licences."""

import sys
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from sgl_prebuilt._shared.messages import shorten
from sgl_prebuilt.build.recorded.artifacts import servable, triton_section
from sgl_prebuilt.pack.tags import pin, pins
from sgl_prebuilt.recording.artifacts.section import artifact_sections, distributions_of
from sgl_prebuilt.recording.kernels.references import named_by
from sgl_prebuilt.recording.kernels.section import TritonSection
from sgl_prebuilt.recording.licences import Licences
from sgl_prebuilt.recording.lockfile import Recording


def requirements(recording: Recording) -> list[str]:
    section = triton_section(recording)
    required = {wanted for artifact in servable(recording) for wanted in pins(artifact)}
    return sorted(required | ({pin("triton", section.version)} if section else set()))


def origins(recording: Recording, leave_out: Collection[str]) -> dict[str, Any]:
    if not (section := triton_section(recording)):
        return {}
    omitted = {name for name, kernel in section.kernels.items() if kernel.function in leave_out}
    known = section.provenance.to_json().get("origins", {})
    return {source: places for source, places in known.items() if source not in omitted}


def licence_files(recording: Recording, leave_out: Collection[str]) -> dict[str, bytes]:
    section = triton_section(recording)
    files = _licences_of_kernels(section, leave_out).files() if section else {}
    return files | dict(sorted(_licences_of_artifacts(recording).files().items()))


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

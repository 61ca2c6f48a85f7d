"""Compares the installed wheel of a recording with the environment that it is to serve."""

from pathlib import Path

from sgl_prebuilt.pack.reader import Pack
from sgl_prebuilt.recording.artifacts.checking import of_sources, of_the_environment
from sgl_prebuilt.recording.kernels.checking import check_shipped
from sgl_prebuilt.recording.sections import KERNELS, Finding


def check_installed(pack: Pack, folder: Path) -> list[Finding]:
    """The program's own files are looked for from `folder`. A package must be installed."""
    manifest = pack.manifest
    artifacts = [found for kind in manifest.artifacts for found in pack.artifacts(kind)]
    packages = [finding for finding, _ in of_the_environment(artifacts)]
    sources = [finding for finding, _ in of_sources(artifacts, pack.artifact_file, folder)]
    entries = (entry for _, _, unit in pack.units() for entry in unit.variants.values())
    if any(entry.serves for entry in entries):  # a declared kernel needs no Triton
        triton, *kernels = check_shipped(manifest.compilers[KERNELS], manifest.origins, folder)
        packages, sources = [*packages, triton], [*sources, *kernels]
    lacking = (f._replace(state="changed") if f.state == "unchecked" else f for f in packages)
    return [*lacking, *sources]

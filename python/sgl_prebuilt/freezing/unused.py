"""The parts of packages that serving never reads, which the image is therefore made without."""

from collections.abc import Iterator
from importlib.metadata import Distribution
from pathlib import Path

from sgl_prebuilt.recording.artifacts.section import artifact_sections
from sgl_prebuilt.recording.lockfile import Recording

#: None holds Python code, which is in a graph's key. Triton's ptxas stays, for its misses.
_NEVER_READ = (
    *("triton/backends/nvidia/lib/cupti*", "triton/_C/libproton.so"),  # its profiler
    *("triton/instrumentation/*.so", "triton/plugins/*.so", "triton/FileCheck"),
    *("torch/test", "torch/bin/test_*", "torch/bin/protoc*", "torch/lib/*_test.so"),
    *(f"nvidia/*/bin/{tool}" for tool in ("nvcc", "cudafe++", "fatbinary", "nvlink")),
    "nvidia/*/nvvm/bin",
)
#: A native module is served only if those of these that it was made from are there to compare.
_READ_BY_COMPILERS = "torch/include", "torch/lib/*.a", "nvidia/*/lib/*_static.a"


def unused_patterns(packages: dict[str, Distribution], recording: Recording) -> list[str]:
    """Shell patterns, from the folder that packages are installed in."""
    sites = {Path(str(package.locate_file(""))) for package in packages.values()}
    patterns, needed = _NEVER_READ, list(_compared(recording))
    if None not in needed:
        patterns += _READ_BY_COMPILERS
    kept = {part for path in needed if path for part in (Path(path), *Path(path).parents)}
    matches = ((p, {f.relative_to(site) for site in sites for f in site.glob(p)}) for p in patterns)
    return [pattern for pattern, found in matches if found and kept.isdisjoint(found)]


def _compared(recording: Recording) -> Iterator[str | None]:
    """The installed files that modules were made from. None for one that does not list them."""
    section = artifact_sections(recording).get("native")
    for artifact in section.artifacts.values() if section else ():
        yield from section.headers_of(artifact) if section and artifact.recipe else [None]
